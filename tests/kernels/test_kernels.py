import itertools
import random

import pytest
import torch
import triton
import triton.language as tl

from kernelarc.device import cublaslt_search
from kernelarc.kernels.attention import blocked
from kernelarc.kernels.gemm import hopper, triton_gemm
from kernelarc.runtime.cuda import cublaslt
from kernelarc.runtime.cuda.capture import Capture
from kernelarc.runtime.cuda.cuda_graph import graphed

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def gated_residual(first, second, extras):
    return (first * second + extras[0]).to(tl.float16)


@pytest.mark.parametrize("schedule", ["tiled", "persistent", "tma"])
@pytest.mark.parametrize(
    ("m", "n", "k", "transposed"),
    [
        (1, 8, 8, True),  # smaller than one tile
        (131, 72, 104, True),  # every edge is ragged, and a program takes several tiles
        (64, 64, 64, False),  # whole tiles, and the other layout of b
        (33, 35, 37, True),  # rows that TMA cannot address
    ],
)
def test_triton_gemm(schedule, m, n, k, transposed):
    torch.manual_seed(0)
    a, extra = (torch.randn(m, size, device=TRITON_DEVICE).half() for size in (k, n))
    bs = [(torch.randn(k, n, device=TRITON_DEVICE) / k**0.5).half() for _ in range(2)]
    bs = [b.T.contiguous().T for b in bs] if transposed else bs
    config = triton_gemm.Config(64, 32, 32, 3, 4, 2, schedule)
    result = triton_gemm.matmul(a, bs, [extra], gated_residual, torch.float16, config)
    expected = (a.double() @ bs[0].double()) * (a.double() @ bs[1].double()) + extra
    torch.testing.assert_close(result.double(), expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(("queries", "keys"), [(37, 37), (5, 40), (40, 5)])  # a ragged last block; unequal lengths
@pytest.mark.parametrize("mask", ["none", "causal", "boolean", "added"])
def test_blocked_attention(queries, keys, mask):
    torch.manual_seed(0)
    tensors = [torch.randn(2, 3, length, 8) for length in (queries, keys, keys)]
    visible = (torch.rand(queries, keys) > 0.5).index_fill(1, torch.tensor(0), True)
    tensors += {"boolean": [visible], "added": [torch.randn(2, 1, queries, keys)]}.get(mask, [])
    steps = [("scale", 0.3, None, torch.float32)]
    steps += [("keep" if mask == "boolean" else "add", -torch.inf, given, torch.float32) for given in tensors[3:]]
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=mask == "causal", scale=0.3)
    torch.testing.assert_close(blocked.attention(*tensors[:3], steps, is_causal=mask == "causal", block=16), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("m", "n", "k"), [(131, 256, 192), (1, 40, 48), (33, 35, 37)])  # ragged; one row; unaligned
def test_cublaslt_epilogues_and_layouts(dtype, m, n, k):
    a, b, residual = (torch.randn(shape, device="cuda", dtype=dtype) for shape in [(m, k), (k, n), (m, n)])
    b = b / k**0.5
    bias = torch.randn(n, device="cuda", dtype=dtype)
    activations = {None: lambda x: x, "relu": torch.relu}
    activations["gelu_tanh"] = lambda x: torch.nn.functional.gelu(x, approximate="tanh")
    for weight, added, skip, name in itertools.product(
        [b, b.T.contiguous().T], [None, bias], [None, residual], activations
    ):
        expected = a.double() @ b.double() + sum(term.double() for term in (added, skip) if term is not None)
        result = cublaslt.matmul(a, weight, bias=added, residual=skip, activation=name)
        limit = 2e-2 if dtype == torch.bfloat16 else 1e-3
        torch.testing.assert_close(result.double(), activations[name](expected), atol=limit, rtol=limit)


@pytest.mark.gpu
def test_every_listed_cublaslt_algorithm_is_right_and_is_dropped_on_another_platform():
    a, weight, residual = torch.randn(3, 512, 512, device="cuda", dtype=torch.bfloat16)
    product = cublaslt.Product(512, 512, 512, a.dtype, (False, 512), (True, 512), False, True, None)
    found = cublaslt_search.algorithms(product, 0)
    assert len(found) > 8
    tables = [(algorithm, cublaslt.platform(0)) for algorithm in found] + [(found[0]._replace(id=-1), "another card")]
    for algorithm, tuned_on in tables:
        result = cublaslt.matmul(a, weight.T, residual=residual, algorithm=algorithm, tuned_on=tuned_on)
        torch.testing.assert_close(result.double(), a.double() @ weight.double().T + residual, atol=0.5, rtol=2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "fields"), [(torch.bfloat16, cublaslt_search.FIELDS), (torch.float32, ("id", "tile", "split_k"))]
)
def test_every_field_of_a_cublaslt_configuration_can_be_varied(dtype, fields):
    a, weight = torch.randn(2, 512, 512, device="cuda", dtype=dtype)
    product = cublaslt.Product(512, 512, 512, a.dtype, (False, 512), (True, 512), False, False, None)
    start = cublaslt_search.algorithms(product, 0)[0]
    sizes = cublaslt_search.field_sizes(a.dtype, 0)
    rng = random.Random(0)
    ranks = [{field: rng.randrange(size) for field, size in sizes.items()} for _ in range(60)]
    found = [cublaslt_search.varied(product, 0, start, chosen) for chosen in ranks]
    assert all(len({getattr(algorithm, field) for algorithm in found}) > 1 for field in fields)
    for algorithm in found:
        assert cublaslt.Descriptors(product, 0).build(algorithm)
        result = cublaslt.matmul(a, weight.T, algorithm=algorithm, tuned_on=cublaslt.platform(0))
        torch.testing.assert_close(result.double(), a.double() @ weight.double().T, atol=0.5, rtol=2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function",
    [
        lambda x, weight, rows: x @ weight[8:].T,  # a library's packed parameters, and an address inside an input
        lambda x, weight, rows: hopper.matmul(x, weight.T, residual=x),  # tensor maps
        lambda x, weight, rows: (x.T + weight)[rows],
    ],
)
def test_a_graph_follows_inputs_that_move_or_change_and_keeps_no_copy_of_them(function):
    def draw():
        x, weight = torch.randn(2, 2048, 2048, device="cuda", dtype=torch.bfloat16)
        return x, weight, torch.randint(2048, (9,), device="cuda")

    replay = graphed(function)
    draws = [draw() for _ in range(3)]
    outputs = [replay(*inputs) for inputs in draws]  # all queued before any has run
    torch.testing.assert_close(outputs, [function(*inputs) for inputs in draws])
    draws[2][1].neg_()
    torch.testing.assert_close(replay(*draws[2]), function(*draws[2]))
    misaligned = torch.randn(2048 * 2048 + 1, device="cuda", dtype=torch.bfloat16)[1:].view(2048, 2048)
    torch.testing.assert_close(replay(misaligned, *draws[0][1:]), function(misaligned.clone(), *draws[0][1:]))
    assert list(Capture(function, draws[0], written=[], weights=set()).copies) == [2]


@pytest.mark.gpu
def test_a_graph_reads_weights_in_place_and_follows_them_when_they_move():
    def function(x, weights):
        return x * weights["scale"].clone()[:64] + weights["table"][:64]

    def draw():
        return {"scale": torch.randn(1 << 10, device="cuda"), "table": torch.randint(9, (1 << 24,), device="cuda")}

    replay = graphed(function)
    x = torch.randn(64, device="cuda")
    draws = [draw() for _ in range(4)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    replay(x, draws[0])
    assert torch.cuda.max_memory_allocated() - before < draws[0]["table"].nbytes / 2
    draws[0]["table"].add_(1)
    for weights in [*draws, draws[0]]:
        torch.testing.assert_close(replay(x, weights), function(x, weights))


@pytest.mark.gpu
def test_a_graph_whose_inputs_cannot_be_relocated_copies_them_in():
    replay = graphed(lambda x: x.clone() + 1)
    inputs = [torch.randn(64, device="cuda") for _ in range(3)]
    torch.testing.assert_close([replay(x) for x in inputs], [x + 1 for x in inputs])


@pytest.mark.gpu
def test_an_input_whose_address_a_kernel_hides_is_copied_and_the_others_are_not():
    def function(*inputs):
        _add_hidden[1,](inputs[0], inputs[3].data_ptr() // 4, total := torch.empty_like(inputs[0]))
        return total * inputs[1] + inputs[2] - inputs[4]

    replay = graphed(function)
    draws = [torch.randn(5, 64, device="cuda").unbind() for _ in range(3)]
    torch.testing.assert_close([replay(*inputs) for inputs in draws], [function(*inputs) for inputs in draws])
    assert list(Capture(function, draws[0], written=[], weights=set()).copies) == [3]


@triton.jit(do_not_specialize=["quarter"])
def _add_hidden(x, quarter, total):
    at = tl.arange(0, 64)
    tl.store(total + at, tl.load(x + at) + tl.load((quarter * 4).to(tl.pointer_type(tl.float32)) + at))


@pytest.mark.gpu
def test_a_graph_reads_new_inputs_and_leaves_old_outputs_alone():
    double = graphed(lambda x: x * 2)
    inputs = [torch.randn(64, device="cuda") for _ in range(3)]
    outputs = [double(x) for x in inputs]
    torch.testing.assert_close(outputs, [x * 2 for x in inputs])


@pytest.mark.gpu
@pytest.mark.parametrize("is_relocated", [True, False])
def test_a_graph_updates_the_caller_s_inputs_once_a_call(is_relocated):
    def step(x, mean, variance, count, cache):
        cache.index_copy_(0, count % 4, x[:1] if is_relocated else x.clone()[:1])
        count.add_(1)
        return torch.nn.functional.batch_norm(x, mean, variance, training=True), cache

    def draw():
        floats = [torch.rand(shape, device="cuda") for shape in ((64, 8), (8,), (8,), (4, 8))]
        return [*floats[:3], torch.zeros(1, dtype=torch.long, device="cuda"), floats[3]]

    replay = graphed(step, updates=True)
    misaligned = torch.rand(9, device="cuda")[1:]
    for inputs in (first := draw(), first, draw(), [first[0], misaligned, *first[2:]]):
        expected = step(*(copies := [tensor.clone() for tensor in inputs]))
        with torch.inference_mode():
            found = replay(*inputs)
        torch.testing.assert_close([found, inputs], [expected, copies])
        assert found[1] is inputs[4]
    capture = Capture(step, draw(), written=[1, 2, 3, 4], weights=set())
    assert list(capture.copies) == ([0] if not is_relocated else []) + [3]
