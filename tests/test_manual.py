"""Programs written from the manual of commit 141184e keep working, and so do its campaigns.

Add to these lists, and never take from them.
"""

import ast
import functools
import importlib
import inspect
import json
import runpy
import shlex
import sys
import tarfile
import time
from pathlib import Path

import pytest
import torch
import typer
from torch import nn
from typer.testing import CliRunner

import kernelarc
from kernelarc import ops
from kernelarc.agents.space import MOVES
from kernelarc.api import model as model_api
from kernelarc.campaign.submissions import SubmissionReport
from kernelarc.campaign.summary import current_setup
from kernelarc.cli.main import app
from kernelarc.guard.check import CheckReport
from kernelarc.problem.locate import bundled_names
from kernelarc.store.folder import read_campaign
from tests.support.helpers import load, space_of
from tests.support.planning import instead_of_searching

SIGNATURES = [
    "optimize(fn_or_module, example_inputs, *, budget='2m', candidates=None, out=None, atol=None, rtol=None, "
    "check=None, make_inputs=None, start=None, precision='tolerance', objective='wall', seed=None, dynamic=None, "
    "axes=None, training=None, max_extra_memory=None, deterministic=False)",
    "optimize_model(model, run, *, budget='10m', candidates=None, out=None, atol=None, rtol=None, check=None, "
    "precision='tolerance', seed=None, dynamic=None, max_extra_memory=None, deterministic=False)",
    "load(folder)",
    "ops.geqrf(A, precision='fp32')",
    "ops.qr(A, mode='reduced', precision='fp32')",
    "ops.matmul(a, b, *, bias=None, activation=None, up=None, up_bias=None, residual=None)",
    "ops.moe_backward(grad_output, hidden_states, expert_indices, routing_weights, gate, up, down, *, "
    "precision='fp32')",
    "ops.nvfp4_attention(q, k, v, mask=None, scale=None, *, per_head=False)",
    "ops.paged_prefill(q, k_cache, v_cache, qo_indptr, kv_indptr, kv_indices, scale=None, *, last_page_len=None)",
]
BENCHMARKS = [
    "guard",
    "gemm",
    "projection",
    "decoder-layer",
    "paged-prefill",
    "nvfp4-attention",
    "moe-backward",
    "qr",
    "ablation",
]
COMMAND_LINES = [
    "optimize a b --out d --budget 1h30m --candidates 3 --target 2 --start k.py --max-extra-memory 512MB --json",
    "optimize a --deterministic --seed 1 --retention 4 --learn-from d --learn-from e --baselines b.csv --sanitize",
    "optimize a --no-deterministic --strategies d --ray host --device cuda:all --workloads 0-4 --objective wall",
    "optimize a --precision strict --llm p:m --llm-url u --agent-command c --agents 2 --turn-timeout 5m",
    "optimize a --llm p:m --max-tokens 9 --max-cost 1.5 --price 3,15 --reply-tokens 16000",
    "check a k.py --timeout 5 --device cpu --workloads 0,3 --objective device --precision tolerance --sanitize",
    "check a k.py -o t.jsonl --json",
    "inspect a b --arch sm_80 --json",
    "status d --baselines b.csv --json",
    *(f"export d --format {name} -o path" for name in ("python", "sol", "gpumode", "kernelbench")),
    "report d",
    "report d --output r.html",
    "brief d --agent ann --strategy s --show 3 -o brief.md",
    "submit d k.py --agent ann --idea why --queue --device cpu --json",
    "drain d --device cpu --tune 30s --json",
    "mcp d",
    *(f"bench {name} --device cpu --plot a.png --json" for name in BENCHMARKS),
    "doctor --device cpu --json",
]
SUMMARY_FIELDS = {
    "candidates",
    "queued",
    "speedup",
    "final",
    "is_reference",
    "precision",
    "peak_bytes",
    "shapes",
    "agents",
    "judges",
    "cost",
    "notes",
    "log",
    "sol_score",
}
MOVE_NAMES = {
    "addmm",
    "batch_products",
    "blocked_attention",
    "branches",
    "channels_last",
    "cublaslt",
    "cublaslt_expert",
    "cuda_graph",
    "cudnn_search",
    "direct_convolution",
    "exact_fusion",
    "gemm_pipeline",
    "hoist_constants",
    "hopper_gemm",
    "hopper_training",
    "householder_qr",
    "in_place",
    "inductor",
    "layout",
    "masked_attention",
    "merge_projections",
    "no_host_sync",
    "patch_product",
    "sdpa",
    "split_fp32",
    "triton_convolution",
    "paged_prefill",
    "nvfp4_attention",
    "moe_backward",
    "tma_gemm",
    "triton_gemm",
}


@pytest.mark.parametrize("promised", SIGNATURES, ids=lambda text: text.partition("(")[0])
def test_each_function_keeps_its_parameters_their_order_and_their_defaults(promised):
    name, _, parameters = promised.partition("(")
    found = inspect.signature(functools.reduce(getattr, name.split("."), kernelarc))
    arguments = ast.parse(f"def function({parameters}: ...").body[0].args
    positional = [argument.arg for argument in arguments.args]
    defaults = dict(zip(reversed(positional), reversed(arguments.defaults), strict=False))
    defaults |= dict(zip([argument.arg for argument in arguments.kwonlyargs], arguments.kw_defaults, strict=True))
    assert found.bind(*positional).arguments == {name: name for name in positional}
    found.bind(**dict.fromkeys([*positional, *defaults]))
    found.bind(*[name for name in positional if name not in defaults])
    for parameter, default in defaults.items():
        assert found.parameters[parameter].default == ast.literal_eval(default), parameter


def test_each_command_line_is_understood():
    commands = typer.main.get_command(app).commands
    for line in COMMAND_LINES:
        name, *arguments = shlex.split(line)
        assert not commands[name].make_context(name, arguments).args, line


def test_bundled_problems_and_moves_keep_their_names():
    assert {"demo", *BENCHMARKS} - {"guard", "ablation"} <= set(bundled_names())
    assert MOVE_NAMES.issubset(MOVES)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Two campaigns of that commit for `(x * scale).sin() + 1`, whose results are compiled plans.

    `folder` is a problem's, with a scale of 2. `function` is a module's, over 2 to 12 rows, with a scale of 0 to 7.
    """
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    with tarfile.open(Path(__file__).parent / "support/campaigns/141184e.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield tmp_path


def printed(*arguments):
    finished = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert finished.exit_code == 0, finished.output
    return finished.stdout


def test_json_keeps_its_fields(stored):
    summary = json.loads(printed("status", stored / "folder", "--json"))
    assert SUMMARY_FIELDS.issubset(summary) and summary["speedup"].keys() == {"eager", "torch_compile"}
    assert {"name", "workloads"} <= json.loads(printed("inspect", stored / "folder", "--json")).keys()
    assert {"status", "reason", "speedup", "precision", "shapes", "notes"} <= CheckReport.model_fields.keys()
    assert {"status", "reason", "speedup", "outcome", "attempt", "shapes"} <= SubmissionReport.model_fields.keys()


IS_BYTECODE_USABLE = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="it holds Python 3.11's bytecode")


@pytest.mark.parametrize("name", ["folder", pytest.param("function", marks=IS_BYTECODE_USABLE)])
def test_its_campaigns_open_load_and_export_and_their_recipes_still_render(name, stored):
    campaign = stored / name
    scale = 2 if name == "folder" else torch.arange(8.0)
    x = torch.randn(4, 8)
    expected = (x * scale).sin() + 1
    inputs = [x] if name == "folder" else [x, {"scale": scale}]
    summary = json.loads(printed("status", campaign, "--json"))
    assert summary["final"] and summary["candidates"] == 1 and summary["speedup"]["eager"] > 100
    printed("report", campaign)
    assert "inductor" in (campaign / "report.html").read_text()

    loaded = kernelarc.load(campaign)
    torch.testing.assert_close(loaded(x), expected)
    assert loaded.fallbacks == 0
    printed("export", campaign, "-o", stored / "export")
    torch.testing.assert_close(runpy.run_path(str(stored / "export/solution.py"))["run"](*inputs), expected)

    with read_campaign(campaign) as store:
        problem = store.problem()
        [recipe] = [attempt.recipe for attempt in store.attempts(current_setup(store)) if "inductor" in attempt.recipe]
        _, space = space_of(problem, torch.device("cpu"))
    assert space.is_valid(recipe)
    torch.testing.assert_close(load(space.render(recipe), stored).run(*inputs), expected)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        time.sleep(0.002)  # so that it is the model's hot spot
        return self.linear(x).tanh() + x


@pytest.fixture
def scripted(monkeypatch, tmp_path):
    instead_of_searching(monkeypatch, tmp_path / "campaign", [])
    monkeypatch.syspath_prepend(tmp_path)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield


def test_a_program_that_optimises_a_module_and_packages_it(scripted, tmp_path):
    block = Block().eval()
    x = torch.randn(2, 5, 4)
    result = kernelarc.optimize(block, x, budget=60, seed=1, dynamic={"seq": (2, 9)}, max_extra_memory="512MB")
    assert result.speedup["eager"] and isinstance(result.peak_memory, dict) and result.folder == tmp_path / "campaign"
    torch.testing.assert_close(result.kernel(x[:, :3].clone()), block(x[:, :3]))
    assert result.kernel.original is block and result.kernel.fallbacks == 0

    result.export(tmp_path / "manual_block")
    package = importlib.import_module("manual_block")
    expected = block(x)
    assert package.apply(block) is block
    torch.testing.assert_close(block(x), expected)
    with pytest.warns(UserWarning, match="runs the original"):
        block(torch.randn(2, 10, 4))
    package.undo(block)
    block(torch.randn(2, 10, 4))
    assert package.fallbacks() == 1
    with pytest.raises(kernelarc.InputError):
        kernelarc.optimize(block, x, budget="soon")
    assert issubclass(kernelarc.MachineError, Exception)


def test_a_program_that_optimises_a_model(scripted, tmp_path, monkeypatch):
    monkeypatch.setattr(model_api, "_timed_pair", lambda *_: (2.0, 1.0))
    model = nn.Sequential(Block(), Block()).eval()
    x = torch.randn(3, 4)
    expected = model(x)
    result = kernelarc.optimize_model(model, lambda model: model(x), budget="10m")
    assert result.spots and result.speedup == 2 and "%" in str(result)
    for step, is_installed in ((result.undo, False), (result.apply, True)):
        step()
        assert any("forward" in vars(module) for module in model.modules()) == is_installed
        torch.testing.assert_close(model(x), expected)
    result.export(tmp_path / "manual_model")
    assert result.fallbacks == 0 and importlib.import_module("manual_model").fallbacks() == 0


def test_the_examples_of_ops():
    x, gate, up = torch.randn(3, 8, 8)
    found = ops.matmul(x, gate.T, bias=x[0], activation="gelu", residual=up)
    torch.testing.assert_close(found, nn.functional.gelu(x @ gate.T + x[0]) + up)
    found = ops.matmul(x, gate.T, activation="silu", up=up.T)
    torch.testing.assert_close(found, nn.functional.silu(x @ gate.T) * (x @ up.T))
    torch.testing.assert_close(tuple(ops.geqrf(x, precision="fast")), tuple(torch.geqrf(x)))
    for mode in ("reduced", "complete", "r"):
        torch.testing.assert_close(tuple(ops.qr(x, mode=mode)), tuple(torch.linalg.qr(x, mode=mode)))

    q, k, v = torch.randn(3, 1, 2, 16, 16).bfloat16()
    out, weights = ops.nvfp4_attention(q, k, v, mask=None, scale=None, per_head=False)
    assert out.shape == weights.shape == q.shape
    offsets = torch.tensor([0, 1])
    out, lse = ops.paged_prefill(q[:, 0], k, v, offsets, offsets, offsets[:1], 0.25, last_page_len=None)
    assert (out.shape, lse.shape, lse.dtype) == ((1, 16, 16), (1, 16), torch.float32)
    experts = torch.randn(3, 2, 8, 8)
    gradients = ops.moe_backward(x, x, torch.zeros(8, 1).long(), torch.ones(8, 1), *experts, precision="fp32")
    assert [gradient.shape for gradient in gradients] == [(8, 8), (8, 1), *[(2, 8, 8)] * 3]
