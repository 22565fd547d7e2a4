"""A Triton launch, a branch, FlexAttention and a collective pass through, and the moves apply around them."""

import pytest
import torch

from kernelarc.compiler.effects import waits_for_others
from kernelarc.compiler.frontend.launches import written_parameters
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.symbolic import SymbolicSizes
from kernelarc.device.target import present_target
from kernelarc.problem.reference import import_source
from tests.support.helpers import load, problem, source, space_of

KERNELS = """
import torch.distributed as dist
import triton
import triton.language as tl
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

@triton.jit
def doubled(pointer, places, inside):
    return 2 * tl.load(pointer + places, inside)

@triton.jit
def add_twice(x, out, count, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    targets = out + places
    total = tl.load(targets, places < count) + doubled(x, places, places < count).to(DTYPE)
    tl.store(targets, total.to(x.dtype.element_ty), places < count)

@triton.autotune(
    [triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 256})],
    key=["count"],
    do_bench=lambda call, quantiles: [1.0] * 3,
)
@triton.heuristics({"EVEN": lambda given: given["count"] % given["BLOCK"] == 0})
@triton.jit
def negate(x, out, count, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, -tl.load(x + places, places < count), places < count)

def launched(h, state):
    add_twice[(4,)](h, state, 512, tl.float32, BLOCK=128)
    return h + state

def tuned(h, state):
    out = torch.empty_like(h)
    negate[lambda meta: (triton.cdiv(h.numel(), meta["BLOCK"]),)](h, out, h.numel())
    return out

def branched(h, state):
    def inner(h):
        return torch.cond(h[0, 0] > 0, lambda: h * 3, lambda: h.cos() + torch.arange(32, device=h.device))

    return torch.cond(state.sum() > 0, lambda h: h.sin() + state, inner, (h,))

def looped(h, state):
    start = torch.zeros((), device=h.device)
    return torch.while_loop(lambda count, h: count < 3, lambda count, h: (count + 1, h.sin() + state), (start, h))[1]

def flexed(h, state):
    heads = h.view(1, 2, 16, 16)
    biased = lambda score, batch, head, row, column: score + state[row, column]
    mask = create_block_mask(lambda batch, head, row, column: row >= column, 1, 1, 16, 16, h.device)
    return flex_attention(heads, heads.sin(), heads.cos(), biased, mask).reshape(16, 32)

def reduced(h, state):
    dist.all_reduce(h, dist.ReduceOp.MAX)
    return h
"""
RUN = "def run(x, w, v, b, state):\n    return {}(x @ w.T + b, state) @ v + b, x @ v.T\n"
INPUTS = {"x": [16, 32], "w": [32, 32], "v": [32, 32], "b": [32], "state": [16, 32]}
CALLS = ("launched", "tuned", "branched", "looped", "flexed", "reduced")


def drawn(device, sign=1):
    generator = torch.Generator().manual_seed(0)
    return [sign * torch.randn(shape, generator=generator).div(4).to(device) for shape in INPUTS.values()]


def assert_same(function, reference, device):
    for sign in (1, -1):  # a branch goes both ways
        ours = drawn(device, sign)
        theirs = drawn(device, sign)
        with torch.no_grad():
            torch.testing.assert_close((function(*ours), ours), (reference(*theirs), theirs), atol=1e-4, rtol=1e-4)


@pytest.fixture(autouse=True)
def unfused_on_a_cpu(monkeypatch):
    """Inductor takes half a minute to build FlexAttention there."""
    if not torch.cuda.is_available():
        compile = torch.compile
        monkeypatch.setattr(torch, "compile", lambda function, **given: compile(function, **_eagerly(given)))


def _eagerly(settings):
    return settings if "backend" in settings else {"backend": "eager"}


@pytest.mark.filterwarnings("error:KernelArc runs")
@pytest.mark.parametrize("call", CALLS)
def test_the_moves_apply_around_a_call_in_a_problem(call, device, tmp_path, one_process):
    if device.type == "cpu" and torch.cuda.is_available() and call in ("launched", "tuned"):
        pytest.skip("with a GPU, Triton does not interpret")
    reference, space = space_of(problem(KERNELS + RUN.format(call), INPUTS, outputs=("a", "b")), device)
    [program] = space.programs
    assert program.untraced_because == ""
    assert len(program.state) == (call == "launched")
    assert any(map(waits_for_others, program.nodes)) == (call in ("branched", "looped", "reduced"))
    assert_same(lambda *inputs: run(program, *inputs), reference.function, device)
    recipe = {"addmm": {}} | ({"cuda_graph": {}} if "cuda_graph" in space.knobs else {})
    candidate = space.render(recipe)
    assert candidate.files["solution.py"].count("torch.addmm(") == 2
    assert_same(load(candidate, tmp_path).plan_0, reference.function, device)


@pytest.mark.parametrize("call", ["tuned", "branched"])
def test_such_a_call_may_see_a_symbolic_size(call, device):
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("with a GPU, Triton does not interpret")
    function = getattr(import_source(source(KERNELS)), call)
    sizes = SymbolicSizes({"rows": (2, 40)}, [(16,), (2,), (40,)])
    with sizes.in_use():
        with sizes.fake_mode:
            inputs = [torch.empty(sizes.size(sizes.symbols[0]), 32, device="meta") for _ in range(2)]
        program = trace(function, inputs, present_target(device), updates=False, varying=False, sizes=sizes)
    assert program.untraced_because == ""
    inputs = [torch.randn(37, 32, device=device) for _ in range(2)]
    torch.testing.assert_close(run(program, *inputs), function(*inputs))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("triton.jit(add_twice.fn)[(1,)](x, x, 4, tl.float32, 4)", "add_twice, which is no global of its module"),
        ("add_twice[(1,)](x, x, 4, object(), 4)", "it gives a Triton kernel a object"),
        ("add_twice.warmup(x, x, 4, tl.float32, 4, grid=(1,))", "ahead of its launch"),
        ("dist.all_reduce(x, async_op=True)", "`async_op`"),
        ("dist.broadcast(x, 0)", "broadcast"),
    ],
)
def test_a_call_that_cannot_be_written_out_stops_the_trace(body, cause, one_process):
    module = import_source(source(f"{KERNELS}\ndef run(x):\n    {body}\n    return x + 1"))
    program = trace(module.run, [torch.zeros(4)], present_target(torch.device("cpu")), updates=False, varying=False)
    assert program.graph is None and cause in program.untraced_because


@pytest.mark.parametrize(
    ("body", "written"),
    [
        ("tl.store(b, tl.load(a))", "b"),
        ("p = b; p += 1; q = p + 2; tl.atomic_add(q, tl.load(a))", "b"),
        ("p = tl.where(tl.load(c) > 0, a, b); tl.store(pointer=p, value=1)", "ab"),
        ("d = tl.make_tensor_descriptor(c, [1], [1], [1]); d.store([0], doubled(a, 0, True))", "ac"),
        ("add_twice(a, b, 1, tl.float32, 1); doubled(c, 0, True)", "ab"),
        ("c(a)", "ac"),
        ("for p in (a, b): tl.store(p, 0)", "ab"),
    ],
)
def test_what_a_kernel_may_write(body, written):
    module = import_source(source(f"{KERNELS}\ndef kernel(a, b, c):\n    {body}"))
    assert written_parameters(module.kernel) == set(written)
