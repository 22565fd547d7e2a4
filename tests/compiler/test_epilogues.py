"""What the one epilogue matcher reads, and that each family's rewrite of it keeps the results."""

import pytest
import torch

from kernelarc.agents.space import MOVES
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import Kernel, operation
from kernelarc.compiler.patterns.epilogues import find_epilogues
from kernelarc.device.target import described_target
from tests.support.helpers import load, problem, source, space_of
from tests.support.planning import plan

TARGET = described_target(90)
SHAPES = {"x": [2, 3, 5, 16], "w": [8, 16], "b": [8], "g": [8], "skip": [2, 8, 3, 5]}


def traced(body, dtype):
    names = {}
    exec(source(f"def run({', '.join(SHAPES)}):\n    y = F.linear(x, w, b); {body}"), names)
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).div(2).to(dtype) for shape in SHAPES.values()]
    return trace(names["run"], inputs, TARGET, updates=False, varying=False), names["run"], inputs


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("formula", "name"),
    [
        ("y.relu()", "relu"),
        ("y.clamp(min=0)", "relu"),
        ("F.relu6(y)", "relu6"),
        ("F.hardtanh(y, 0, 6)", "relu6"),
        ("F.hardswish(y)", "hardswish"),
        ("y * F.relu6(y + 3) / 6", "hardswish"),
        ("F.gelu(y)", "gelu"),
        ("y * 0.5 * (1 + torch.erf(y / 2**0.5))", "gelu"),
        ("F.gelu(y, approximate='tanh')", "gelu_tanh"),
        ("0.5 * y * (1 + torch.tanh(0.7978845608 * (y + 0.044715 * y.pow(3))))", "gelu_tanh"),
        ("y * torch.sigmoid(1.702 * y)", "quick_gelu"),
        ("F.silu(y)", "silu"),
        ("y * y.float().sigmoid().to(y.dtype)", "silu"),
        ("y * torch.sigmoid(1.703 * y)", None),
        ("F.hardtanh(y, 0, 7)", None),
        ("y.clamp(0, 60000)", None),  # it is a ReLU on all but the largest numbers
        ("(y * 1e-30 * 1e-30).relu() * 1e30 * 1e30", None),  # and so would this be, if it did not underflow
    ],
)
def test_an_activation_is_known_by_its_values(formula, name, dtype):
    program = traced(f"return {formula}", dtype)[0]
    [found] = find_epilogues(program, lambda _: True)
    assert (found.stages and found.stages.activation) == name


CHANNELS_FIRST = "y = y.permute(0, 3, 1, 2); "


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("return skip + (g * y).permute(0, 3, 1, 2)", {"hopper_gemm": "", "triton_gemm": "", "cublaslt": "mul add"}),
        (f"{CHANNELS_FIRST} return (y + skip).relu()", {"hopper_gemm": "", "triton_gemm": "", "cublaslt": ""}),
        (f"{CHANNELS_FIRST} return y * g[:, None, None] + b.view(1, 8, 1, 1)", {"hopper_gemm": "", "triton_gemm": ""}),
        (f"{CHANNELS_FIRST} return y * g[:5]", {"hopper_gemm": "mul", "triton_gemm": ""}),  # not along the columns
        (f"v = g.abs(); {CHANNELS_FIRST} return F.batch_norm(y, b, v, g).relu()", {"triton_gemm": "abs"}),
        ("return y.view(6, 5, 8).tanh() * skip[0, :, 0].T", {"hopper_gemm": "tanh mul", "triton_gemm": ""}),
        ("return y.relu() + skip.permute(0, 2, 3, 1)", {"hopper_gemm": "", "cublaslt": "add"}),
        ("return (y / 8).relu() * g", {"hopper_gemm": "mul", "cublaslt": "div relu mul"}),
    ],
)
def test_each_family_takes_what_it_can(body, left):
    for name, expected in left.items():
        program, function, inputs = traced(body, torch.float16)
        move = MOVES[name]
        assert any(move.apply(program, knobs) for knobs in move.options([program], strict=True)[1])
        views = ("", "reshape", "permute", "expand", "slice", "select", "unsqueeze")
        assert [operation(node) for node in program.nodes if operation(node) not in views] == expected.split(), name
        assert sum(isinstance(node.target, Kernel) for node in program.nodes) == 1
        torch.testing.assert_close(run(program, *inputs), function(*inputs), atol=4e-3, rtol=4e-3)


def test_the_triton_kernel_reads_a_norm_and_a_residual_through_a_permutation(kernel_device, tmp_path):
    body = f"v = g.abs() + 1; y = x @ w.T; {CHANNELS_FIRST} return F.relu6(F.batch_norm(y, b, v, g, b) + skip)"
    posed = problem(f"def run({', '.join(SHAPES)}):\n    {body}", SHAPES, dtype="float16")
    reference, space = space_of(posed, kernel_device, TARGET if kernel_device.type == "cpu" else None)
    candidate = space.render({"triton_gemm": space.priors["triton_gemm"][0]})
    assert "batch_norm" not in candidate.files["solution.py"]
    inputs = reference.draw(posed.workloads[0])
    torch.testing.assert_close(
        load(candidate, tmp_path).run(*inputs), reference.function(*inputs), atol=0.01, rtol=0.01
    )


def test_rows_that_vary_get_a_few_tilings():
    def function(x, w, b):
        return torch.nn.functional.gelu((x.view(-1, 64) @ w.T).view(x.shape) + b) + x

    weights = (torch.randn(64, 64).half() / 8, torch.randn(64).half())
    planned = plan(
        function,
        (torch.randn(2, 900, 64).half(), *weights),
        dynamic={"rows": (2, 4096)},
        axes={"x": {1: "rows"}},
        target=TARGET,
    )
    result = planned.result({"hopper_gemm": planned.space.priors["hopper_gemm"][0]})
    text = result.source.files["solution.py"]
    calls = text.count("hopper.matmul(")  # one for each bucket
    assert text.count("residual=") == calls > 0
    assert text.count("hopper.Tiling(") == 3 * calls
    for rows in (2, 77):
        x = torch.randn(2, rows, 64).half()
        torch.testing.assert_close(result.kernel(x, *weights), function(x, *weights), atol=4e-3, rtol=4e-3)
    assert not result.kernel.fallbacks
