import pytest
import torch

from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import aten, is_tensor, value
from kernelarc.compiler.passes import compact_scatters
from kernelarc.device.target import described_target


def accumulated(other, tokens, rows):
    return other + torch.zeros(50, 6).index_put([tokens], rows, accumulate=True).half()


def masked(other, tokens, rows):
    is_shown = (tokens > 0)[..., None]
    tokens = torch.where(tokens > 0, tokens, 900)
    return other + aten._unsafe_masked_index_put_accumulate(torch.full((50, 6), 0.0), is_shown, [tokens], rows).half()


def overwritten(other, tokens, rows):
    return other + torch.zeros(50, 6).index_put([tokens], rows)


def onto_ones(other, tokens, rows):
    return other + torch.full((50, 6), 1.0).index_put([tokens], rows, accumulate=True)


def returned(other, tokens, rows):
    return torch.zeros(50, 6).index_put([tokens], rows, accumulate=True)


@pytest.mark.parametrize("function", [accumulated, masked, overwritten, onto_ones, returned])
def test_repeated_and_negative_tokens_are_summed_in_a_small_table(function, monkeypatch):
    monkeypatch.setattr(compact_scatters, "_LEAST_BYTES", 0)
    torch.manual_seed(0)
    inputs = [torch.randn(50, 6).half(), torch.tensor([[3, 49, 3, 0], [-1, 7, 3, -50]]), torch.randn(2, 4, 6)]
    program = trace(function, inputs, described_target(90), updates=False, varying=False)
    assert compact_scatters.COMPACT_SCATTERS.apply(program, {}) == (function in (accumulated, masked))
    has_small_table = any(is_tensor(node) and value(node).shape == (9, 6) for node in program.nodes)
    assert has_small_table == (function in (accumulated, masked))
    torch.testing.assert_close(run(program, *inputs), function(*inputs))
