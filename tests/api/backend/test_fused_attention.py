"""The move that replaces `scaled_dot_product_attention` in a graph that trains."""

import math
from unittest import mock

import pytest
import torch
import transformers as hf
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import kernelarc
from kernelarc.api.backend.training import fused_attention
from kernelarc.kernels.flash import members, plain
from kernelarc.ops import flash
from tests.support.backend import compiled, taken
from tests.support.steps import BUDGET, without_searching

pytestmark = pytest.mark.filterwarnings("error:KernelArc runs")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if torch.cuda.is_available() else torch.float32
TOLERANCE = {"atol": 0.06, "rtol": 0.03} if torch.cuda.is_available() else {}
OURS = "attention by flash_attention: 1"


@pytest.fixture(autouse=True)
def at_any_size(fresh, monkeypatch, request):
    if DEVICE == "cpu":
        request.getfixturevalue("graphs")
    monkeypatch.setattr(fused_attention, "_suits_kernels", lambda *_: True)
    monkeypatch.setattr(fused_attention, "_beats_pytorch", lambda *_: True)
    with torch.enable_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """For each forward pass: the heads of its keys, whether it is causal, and its mask."""
    seen = []
    module = plain if DEVICE == "cpu" else members
    attention = module.attention

    def watched(query, key, value, scale, is_causal, mask, *rest):
        seen.append((key.shape[1], is_causal, mask))
        return attention(query, key, value, scale, is_causal, mask, *rest)

    monkeypatch.setattr(module, "attention", watched)
    return seen


def moves_of(function):
    return [move for graph in kernelarc.explain(function).graphs for move in graph.early_moves]


def inputs_of(length=9):
    operands = [torch.randn(2, heads, length, 8, device=DEVICE, dtype=DTYPE, requires_grad=True) for heads in (4, 2, 2)]
    seen = torch.rand(2, 1, length, length, device=DEVICE) < 0.5
    return *operands, seen | torch.eye(length, device=DEVICE, dtype=torch.bool)


def step(function, inputs):
    out = function(*inputs)
    return out, torch.autograd.grad(out.float().sin().sum(), inputs[:3])


def exact_step(function, inputs):
    with sdpa_kernel(SDPBackend.MATH):
        return step(function, inputs)


def repeated(heads):
    batch, count, length, size = heads.shape
    return heads[:, :, None, :, :].expand(batch, count, 2, length, size).reshape(batch, 2 * count, length, size)


def spread(query, key, value, seen):
    return sdpa(query, repeated(key), repeated(value), attn_mask=seen, scale=0.3).transpose(1, 2).flatten(2)


def interleaved_and_added(query, key, value, seen):
    bias = torch.zeros_like(seen, dtype=query.dtype).masked_fill(~seen, -math.inf)
    return sdpa(query, key.repeat_interleave(2, dim=1), value.repeat_interleave(2, 1), bias).view(8, -1)


def tiled(query, key, value, seen):
    key, value = (one[:, None].expand(2, 2, 2, 9, 8).reshape(2, 4, 9, 8) for one in (key, value))
    return sdpa(query, key, value, seen[0, 0])


def from_positions(query, key, value, seen):
    positions = torch.arange(9, device=query.device)
    return sdpa(query, key, value, positions[:, None] >= positions, enable_gqa=True)


def from_a_window(query, key, value, seen):
    return sdpa(query, key, value, torch.ones(9, 9, device=query.device).bool().tril().triu(-3), enable_gqa=True)


def from_outside_a_checkpoint(query, key, value, seen):
    bias = torch.full((9, 9), -math.inf, dtype=query.dtype, device=query.device).triu(1)
    return checkpoint(lambda: sdpa(query, key, value, bias, enable_gqa=True), use_reentrant=False)


def under_autocast(query, key, value, seen):
    with torch.autocast(DEVICE, torch.bfloat16):
        return sdpa(query.float(), key.float(), value, seen, enable_gqa=True)


@pytest.mark.parametrize(
    ("function", "key_heads", "is_causal"),
    [
        (spread, 2, False),
        (interleaved_and_added, 2, False),
        (tiled, 4, False),
        (from_positions, 2, True),
        (from_a_window, 2, False),
        (from_outside_a_checkpoint, 2, True),
        (under_autocast, 2, False),
    ],
)
def test_each_spelling(function, key_heads, is_causal, calls):
    inputs = inputs_of()
    fast = compiled(function)
    tolerance = {"atol": 0.06, "rtol": 0.03} if function is under_autocast else TOLERANCE
    assert_close(step(fast, inputs), exact_step(function, inputs), **tolerance)
    assert moves_of(fast) == [OURS]
    assert {(*call[:2], call[2] is None) for call in calls} == {(key_heads, is_causal, is_causal)}


def split_in_order(merged):
    return [part.view(2, 9, -1, 8).transpose(1, 2) for part in merged.split([32, 16, 16], dim=2)]


def unbound(merged):
    return merged[..., :48].contiguous().reshape(2, 9, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)


def out_of_order(merged):
    query, value, key = split_in_order(merged)
    return query, key, value


@pytest.mark.parametrize(("split", "is_packed"), [(split_in_order, True), (unbound, True), (out_of_order, False)])
def test_a_packed_projection_gets_its_gradient_whole(split, is_packed, monkeypatch):
    def attend(merged):
        return sdpa(*split(merged * 1), is_causal=True, enable_gqa=True)

    forward = mock.Mock(wraps=flash._FORWARD)
    monkeypatch.setattr(flash, "_FORWARD", forward)
    inputs = [torch.randn(2, 9, 64, device=DEVICE, dtype=DTYPE, requires_grad=True)]
    assert_close(step(compiled(attend), inputs), exact_step(attend, inputs), **TOLERANCE)
    assert (forward.call_args.args[1] is None) == is_packed


@pytest.mark.parametrize(("function", "copies"), [(spread, False), (interleaved_and_added, True)])
def test_the_output_is_copied_only_for_a_view_that_needs_it(function, copies, monkeypatch):
    add_layout = mock.Mock(wraps=fused_attention._add_layout)
    monkeypatch.setattr(fused_attention, "_add_layout", add_layout)
    compiled(function)(*inputs_of())
    assert add_layout.call_args.args[1] != copies


def test_pytorch_keeps_a_causal_call_on_which_it_is_faster(monkeypatch):
    monkeypatch.setattr(fused_attention, "_beats_pytorch", lambda *_: False)
    inputs = inputs_of()
    fast = compiled(from_positions)
    assert_close(step(fast, inputs), exact_step(from_positions, inputs), **TOLERANCE)
    assert moves_of(fast) == ["attention by PyTorch, without its mask: 1"]


def test_a_budget_still_searches_the_calls_around_it(inductor, graphs, monkeypatch):
    without_searching(monkeypatch)
    inputs = inputs_of()
    fast = compiled(spread, options=BUDGET)
    assert_close(step(fast, inputs), exact_step(spread, inputs), **TOLERANCE)
    assert ("searched plan", 1) in taken(fast)


def with_a_bias(query, key, value, seen):
    return sdpa(query, key, value, torch.where(seen, 0.0, -2.0).to(query.dtype), enable_gqa=True)


def with_a_mask_for_each_head(query, key, value, seen):
    return sdpa(query, key, value, torch.cat([seen, seen.mT] * 2, 1), enable_gqa=True)


def with_a_chosen_kernel(query, key, value, seen):
    with sdpa_kernel(SDPBackend.MATH):
        return spread(query, key, value, seen)


@pytest.mark.parametrize("function", [with_a_bias, with_a_mask_for_each_head, with_a_chosen_kernel])
def test_look_alikes_are_left_alone(function):
    fast = compiled(function)
    fast(*inputs_of())
    assert moves_of(fast) == []


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_sizes_that_depend_on_the_data_are_left_alone():
    def shortened(query, key, value, seen):
        count = seen[0, 0, 0].sum().item()
        torch._check(count > 1)
        return sdpa(query[:, :2, :1].expand(-1, -1, count, -1), key, value)

    fast = compiled(shortened, fullgraph=True)
    *operands, seen = inputs_of()
    assert fast(*operands, seen.fill_(True)).shape[2] == 9
    assert moves_of(fast) == []


def test_writes_between_two_calls_are_seen():
    def twice(query, key, value, seen):
        seen = seen.clone()
        key = key * 1
        keys = repeated(key)
        key += 1
        first = sdpa(query, keys, repeated(value), seen)
        seen[..., 0] = True
        return first + sdpa(query, keys, repeated(value), seen)

    inputs = inputs_of()
    assert_close(step(compiled(twice), inputs), exact_step(twice, inputs), **TOLERANCE)


def test_a_repeat_without_gradients_gives_none():
    def cut_off(query, key, value, seen):
        with torch.no_grad():
            keys = repeated(key)
        return sdpa(query, keys, repeated(value), seen)

    query, key, *_ = inputs = inputs_of()
    compiled(cut_off)(*inputs).sum().backward()
    assert query.grad.any()
    assert key.grad is None


def test_one_graph_serves_all_lengths():
    fast = compiled(spread, dynamic=True)
    for length in (9, 128, 131):
        inputs = inputs_of(length)
        assert_close(step(fast, inputs), exact_step(spread, inputs), **TOLERANCE)
    assert moves_of(fast) == [OURS]


@pytest.mark.parametrize("way", ["plain", "inside", "reentrant"])
def test_dropout_is_the_same_in_both_passes_and_changes_between_steps(way):
    def dropping(value):
        zeros = torch.zeros_like(value)
        return sdpa(zeros, zeros, value, dropout_p=0.25, is_causal=True)

    fast = compiled((lambda value: checkpoint(dropping, value, use_reentrant=False)) if way == "inside" else dropping)

    def weights():
        identity = torch.eye(32, device=DEVICE, dtype=DTYPE).repeat(2, 2, 1, 1)
        value = identity.clone().requires_grad_()
        out = checkpoint(fast, value, use_reentrant=True) if way == "reentrant" else fast(value)
        out.backward(identity)
        assert_close(value.grad.mT, out)
        return out != 0

    first = weights()
    assert first.sum().item() / (4 * 16 * 33) == pytest.approx(0.75, abs=0.04)
    assert not torch.equal(weights(), first)
    torch.manual_seed(0)
    assert torch.equal(weights(), first)
    assert set(moves_of(fast)) == {OURS}


def test_checkpointed_layers_share_one_summary_of_packed_sequences(calls):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = hf.LlamaConfig(num_hidden_layers=2, vocab_size=20, use_cache=False, **sizes)
    model = hf.LlamaModel(config).to(DEVICE, DTYPE).train()
    model.gradient_checkpointing_enable()
    tokens = torch.randint(20, (2, 9), device=DEVICE)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 0, 1], range(9)], device=DEVICE)
    fast = compiled(model)
    outputs = [one(tokens, position_ids=positions).last_hidden_state for one in (fast, model)]
    found, right = (torch.autograd.grad(out.float().sin().mean(), list(model.parameters())) for out in outputs)
    assert_close((outputs[0], found), (outputs[1], right), **TOLERANCE)
    assert moves_of(fast) == ["attention by flash_attention: 2"]
    assert [call[0] for call in calls] == [1] * 4
    assert calls[0][2].bits is calls[1][2].bits
