import random
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kernelarc import ops
from kernelarc.kernels.gemm import hopper, launch
from kernelarc.kernels.gemm.fp32 import halves
from kernelarc.kernels.gemm.fp32.epilogue import Ending
from kernelarc.kernels.gemm.ranking import for_any_rows, ranked
from kernelarc.kernels.gemm.tilings import Form, Tiling, is_possible
from tests.support.helpers import spilled_bytes

DTYPES = (torch.bfloat16, torch.float16)


@pytest.fixture
def card():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return "cuda"


def operands(form, m, n, k, device, offset=0):
    def drawn(*shape, transposed=False, scale=1.0):
        flat = (torch.randn(offset + torch.Size(shape).numel(), device=device) * scale).to(form.dtype)[offset:]
        return flat.view(shape[::-1]).T if transposed else flat.view(shape)

    def weight():
        return drawn(k, n, transposed=not form.b_transposed, scale=k**-0.5)

    options = {"bias": drawn(n)} if form.bias else {}
    options |= {"up": weight(), **({"up_bias": drawn(n)} if form.bias else {})} if form.gated else {}
    options |= {"residual": drawn(m, n)} if form.residual else {}
    options |= {name: drawn(n) for name in ("scale", "shift") if getattr(form, name)}
    options |= {"factor": -0.3} if form.factor else {}
    options |= {"residual_first": True} if form.residual_first else {}
    return drawn(m, k, transposed=form.a_transposed), weight(), options | {"activation": form.activation}


def assert_right(result, a, b, options):
    """Against FP64, within four roundings of the largest term."""
    wide = {name: item.double() if torch.is_tensor(item) else item for name, item in options.items()}
    a = a.double()
    b = b.double()
    activation = hopper.ACTIVATIONS[options.get("activation")]
    scaled = (a @ b + wide.get("bias", 0)) * wide.get("factor", 1) * wide.get("scale", 1)
    shifted = scaled + wide.get("shift", 0)
    before, after = (wide["residual"], 0) if "residual_first" in wide else (0, wide.get("residual", 0))
    first = shifted + before
    factor = a @ wide["up"] + wide.get("up_bias", 0) if "up" in wide else torch.ones_like(first)
    expected = activation(first) * factor + after
    largest = torch.stack([scaled, shifted, first]).abs().amax(0)
    limit = 2 * torch.finfo(result.dtype).eps * ((largest + 1) * (factor.abs() + 1) + expected.abs())
    assert result.shape == expected.shape and result.is_contiguous()
    assert ((result - expected).abs() <= limit).all(), (result - expected).abs().max()


def random_case(seed):
    """Any form, with any tiling that it allows, at sizes that are ragged, tiny, or several waves of tiles."""
    rng = random.Random(seed)
    m = rng.choice([1, 16, 131, 200, 777, 2500])
    n = rng.choice([1, 35, 264, 1000, 3000])
    k = rng.choice([3, 64, 72, 333, 1096])
    gated = rng.random() < 0.3
    form = Form(
        rng.choice(DTYPES),
        rng.random() < 0.3 and m > 1,
        rng.random() < 0.3 and n > 1,
        1 + gated,
        n % 8 == 0,
        rng.random() < 0.5,
        rng.choice(list(hopper.ACTIVATIONS)),
        gated,
        rng.random() < 0.5,
    )
    if not gated:
        form = form._replace(**{name: rng.random() < 0.3 for name in ("factor", "scale", "shift")})
        form = form._replace(residual_first=form.residual and rng.random() < 0.5)
    tiling = rng.choice(ranked(form, m, (n,) * form.parts, k))
    varied = tiling._replace(
        stages=rng.choice([2, 3, tiling.stages]), overlap=rng.random() < 0.8, band=rng.randint(1, 5)
    )
    return form, varied if is_possible(varied, form, k) else tiling, (m, n, k)


@pytest.mark.gpu
@pytest.mark.parametrize("seeds", [range(start, start + 16) for start in range(0, 96, 16)], ids=str)
def test_any_form_size_and_tiling(card, seeds):
    cases = [random_case(seed) for seed in seeds]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda case: launch.kernel(*case[:2]), cases))
    for form, tiling, sizes in cases:
        print(form, tiling, sizes)
        a, b, options = operands(form, *sizes, card)
        assert_right(result := hopper.matmul(a, b, **options, tiling=tiling), a, b, options)
        assert all(torch.equal(hopper.matmul(a, b, **options, tiling=tiling), result) for _ in range(50))


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", [None, Tiling(64, 48, 4, 2, 2, 2), Tiling(128, 384, 3, 2)])
def test_projections_share_a_launch(card, tiling):
    parts = [operands(Form(torch.bfloat16, bias=True), 300, n, 200, card) for n in (520, 64, 136)]
    a = parts[0][0].view(2, 150, 200)
    biases = [parts[0][2]["bias"], None, parts[2][2]["bias"]]
    results = hopper.projections(a, [part[1] for part in parts], biases, [None, None, 0.3], tiling)
    each = [{"bias": biases[0]}, {}, {"bias": biases[2], "factor": 0.3}]
    for result, part, options in zip(results, parts, each, strict=True):
        assert_right(result, a, part[1], options)


@pytest.mark.gpu
def test_a_few_tilings_serve_every_m_with_no_further_build(card, monkeypatch):
    form = Form(torch.float16, bias=True, residual=True)
    tilings = for_any_rows(ranked(form, 4096, (768,), 768)[0], form, (768,), 768)
    for m in (500, 1, 2, 63, 129, 4096, 9001):
        a, b, options = operands(form, m, 768, 768, card)
        for tiling in (tilings, *tilings):
            assert_right(hopper.matmul(a, b, **options, tiling=tiling), a, b, options)
        monkeypatch.setattr(launch, "kernel", None)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", list(filter(None, hopper.ACTIVATIONS)))
def test_an_activation_is_within_a_last_place_on_every_number(card, activation):
    x = torch.arange(-(1 << 15), 1 << 15, device=card).to(torch.int16).view(torch.float16).view(-1, 64)
    nothing = torch.zeros_like(x)
    options = {"residual": x, "residual_first": True, "tiling": Tiling(64, 64, 4)}
    found = hopper.matmul(nothing, nothing[:64].T, activation=activation, **options)
    expected = hopper.ACTIVATIONS[activation](x.double()).half()
    torch.testing.assert_close(found, expected, rtol=2**-10, atol=2**-22, equal_nan=True)


@pytest.mark.gpu
def test_a_launch_that_starts_early_waits_for_its_operands(card):
    a, b, _ = operands(Form(torch.float16), 256, 1024, 1024, card)

    def chain(after_each):
        x = a
        for _ in range(20):
            x = hopper.matmul(x, b)
            after_each()
        return x

    expected = chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(found, expected)


def keeping_case(seed):
    rng = random.Random(seed)
    form, _, (m, n, k) = random_case(seed)
    form = Form(*form[:6], form.activation or "silu", form.gated, keeps=True)
    return form, rng.choice(ranked(form, m, (n,) * form.parts, k)[: rng.choice([3, 999])]), (m, n, k)


def assert_keeps_right(form, tiling, sizes, device):
    a, b, options = operands(form, *sizes, device)
    bs = [b, options.get("up")][: form.parts]
    biases = [options.get("bias"), options.get("up_bias")][: form.parts]
    out, *kept = hopper.keeping(a, bs, biases, form.activation, tiling)
    assert_right(out, a, b, options)
    for half, weight, bias in zip(kept, bs, biases, strict=True):
        assert_right(half, a, weight, {} if bias is None else {"bias": bias})


@pytest.mark.parametrize("seed", range(4))
def test_halves_are_kept_on_any_device(seed, device):
    assert_keeps_right(*keeping_case(seed)[:2], (70, 48, 104), device)


@pytest.mark.gpu
def test_halves_are_kept_in_any_form_size_and_tiling(card):
    gated = Form(torch.bfloat16, parts=2, activation="silu", gated=True, keeps=True)
    tilings = [Tiling(128, 256, 4, 2), Tiling(128, 192, 5, 2), Tiling(128, 128, 4, overlap=False)]
    for case in [*map(keeping_case, range(24)), *((gated, tiling, (3001, 5000, 520)) for tiling in tilings)]:
        assert_keeps_right(*case, card)


@pytest.mark.gpu
def test_what_lies_beside_an_operand_reaches_no_result(card):
    a, b = torch.full((2, 320, 320), torch.nan, device=card, dtype=torch.bfloat16)
    hopper.matmul(a, b)  # leaves NaN in shared memory
    a = a[8:139, 8:109].normal_()
    b = b[16:117, 8:80].normal_(std=0.1)
    assert_right(hopper.matmul(a, b), a, b, {})


@pytest.mark.gpu
def test_an_output_past_32_bit_offsets(card):
    a, b, _ = operands(Form(torch.bfloat16), 70_000, 32_768, 64, card)
    assert_right(hopper.matmul(a, b)[-300:], a[-300:], b, {})


SANITIZED = """
import sys
sys.path.insert(0, sys.argv[1])
from tests.kernels.test_hopper_gemm import *
for form, tiling, sizes in map(random_case, range(24)):
    a, b, options = operands(form, *sizes, "cuda")
    hopper.matmul(a, b, **options, tiling=tiling)
for case in map(keeping_case, range(8)):
    assert_keeps_right(*case, "cuda")
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_the_sanitizer_finds_nothing(card, monkeypatch, request):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # or an overrun would stay inside the allocator's pool
    options = ["--tool", "memcheck", "--error-exitcode", "9", "--report-api-errors", "no"]
    command = ["compute-sanitizer", *options, sys.executable, "-c", SANITIZED, request.config.rootpath]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, (finished.stdout + finished.stderr)[:4000]


@pytest.mark.parametrize(
    ("form", "sizes"),
    [
        (Form(torch.bfloat16), (4096, (4096,), 4096)),
        (Form(torch.bfloat16, parts=2, activation="silu", gated=True), (2048, (14336, 14336), 4096)),
        (Form(torch.float16, True, True, bias=True, activation="gelu", residual=True), (16, (1024,), 8192)),
        (Form(torch.float16, bias=True, residual=True, scale=True, shift=True), (25088, (256,), 768)),
        (Form(torch.bfloat16, residual=True), (4096, (2560,), 2560)),  # the widest tiles have the least room
        (Form(torch.float16, parts=3, aligned=False), (131, (35, 35, 35), 64)),
        (Form(torch.bfloat16, parts=2, activation="silu", gated=True, keeps=True), (8192, (8192, 8192), 2048)),
    ],
)
def test_the_chosen_kernel_compiles_and_stays_in_its_registers(form, sizes):
    assert re.search(r"\b0 bytes spill stores", launch.kernel(form, ranked(form, *sizes)[0]).build("sm_90a").resources)


def test_the_chosen_kernel_for_fp32_halves_compiles_and_stays_in_its_registers():
    form = halves.form_of(4096)
    tiling = ranked(form, 4096, (4096,), 4096)[0]
    assert spilled_bytes(halves.kernel(form, Ending(), tiling)) == 0


def test_every_product_has_a_tiling_and_the_grid_covers_it():
    for form, tiling, (m, n, k) in map(random_case, range(100)):
        assert is_possible(tiling, form, k) and tiling.shared_bytes(form) <= 227 << 10
        turns = tiling.grid(m, [n] * form.parts, form.gated)[2]
        assert turns * tiling.cluster_m * tiling.cluster_n * tiling.block_m * tiling.block_n >= m * n * form.parts


@pytest.mark.parametrize("offset", [0, 3])  # addresses that the copy engine takes, and ones that it does not
def test_the_operator_on_any_device(device, offset):
    form = Form(torch.bfloat16, bias=True, activation="silu", gated=True, residual=True)
    a, b, options = operands(form, 70, 48, 104, device, offset)
    assert_right(ops.matmul(a, b, **options), a, b, options)
    for left, right in [(a[0], b), (a.view(2, 35, -1), b), (a, b[:, 0]), (a[:0], b), (a[:, :0], b[:0])]:
        assert_right(ops.matmul(left, right), left, right, {})
    for left, right in [(a[:, ::2], b[::2]), (a[:1].expand(70, -1), b), (a[None], b.expand(2, -1, -1))]:
        assert_right(ops.matmul(left, right), left, right, {})


def test_the_operator_has_gradients_and_compiles_whole(device):
    a, b, options = operands(Form(torch.float16, bias=True, activation="gelu", residual=True), 64, 48, 96, device)
    compiled = torch.compile(ops.matmul, fullgraph=True, backend="aot_eager")
    assert_right(compiled(a, b, **options), a, b, options)
    leaves = [tensor.requires_grad_() for tensor in (a, b, options["bias"])]
    plain = torch.nn.functional.gelu(a @ b + options["bias"]) + options["residual"]
    expected = torch.autograd.grad(plain.square().sum(), leaves)
    for function in (ops.matmul, compiled):
        found = torch.autograd.grad(function(a, b, **options).square().sum(), leaves)
        torch.testing.assert_close(found, expected, atol=0.1, rtol=1e-2)


def test_the_registered_operator_agrees_with_its_shapes_and_gradients():
    a, b = (x.requires_grad_() for x in operands(Form(torch.bfloat16), 6, 8, 16, "cpu")[:2])
    torch.library.opcheck(torch.ops.kernelarc.matmul.default, arguments := (a.view(2, 3, 16), b, *[None] * 5))
    found, expected = (torch.autograd.grad(y.sum(), (a, b)) for y in (torch.ops.kernelarc.matmul(*arguments), a @ b))
    torch.testing.assert_close(found, expected)


@pytest.mark.gpu
def test_the_operator_splits_large_fp32_products_and_works_from_threads_and_streams(card):
    a, b = torch.randn(2, 2048, 2048, device=card)
    exact = a.double() @ b.double()
    assert 0 < (ops.matmul(a, b) - exact).abs().max() < (a @ b - exact).abs().max()
    cases = [operands(Form(torch.bfloat16), 256, 256, 256, card) for _ in range(32)]
    torch.cuda.synchronize()

    def multiply(case):
        with torch.cuda.stream(torch.cuda.Stream()):
            assert_right(ops.matmul(*case[:2]), *case)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(multiply, cases))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"activation": "swish"}, ValueError, "activation is one of"),
        ({"bias": [1.0]}, TypeError, "tensor as bias, not a list"),
        ({"up_bias": torch.ones(4)}, ValueError, "only with up"),
    ],
)
def test_bad_arguments_are_named(options, error, words):
    with pytest.raises(error, match=words):
        ops.matmul(torch.ones(4, 4), torch.ones(4, 4), **options)
