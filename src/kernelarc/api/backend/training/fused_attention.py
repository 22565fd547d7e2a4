"""The move that gives `scaled_dot_product_attention` a kernel which skips what its mask hides, in both passes."""

import collections
import math
import operator
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.fx import GraphModule, Node

from kernelarc.api.backend.training import attention_pattern as pattern
from kernelarc.api.backend.training.attention_pattern import Call, Passed, Shape
from kernelarc.api.backend.training.edits import add_call
from kernelarc.api.backend.training.loss_pattern import tensor_of
from kernelarc.compiler.ir import aten
from kernelarc.compiler.symbolic import tuned
from kernelarc.kernels.cuda.hopper import has_hopper
from kernelarc.kernels.flash.members import covers
from kernelarc.ops.dispatch import triton_shared_memory
from kernelarc.ops.flash import as_heads, attended, random_seed, summarised
from kernelarc.runtime.torch_compat import dynamo

_FEWEST_SCORES = 1 << 23  # with fewer, the host's time for our calls exceeds what the device saves
_FEWEST_VARYING_SCORES = 1 << 26  # sizes that vary have no CUDA graph to spare the host that time
_FEWEST_PLAIN_KEYS = 192  # with fewer, and neither a mask nor dropout, PyTorch's kernels are as fast
_OURS = "by flash_attention"
_UNMASKED = "by PyTorch, without its mask"


def fuse_attention(module: GraphModule) -> str | None:
    """Rewrites the graph and those that it checkpoints, unless the user has chosen among PyTorch's kernels."""
    calls = list(_calls_in(module))
    choices = (cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled, cuda.math_sdp_enabled)
    if not all(is_enabled() for is_enabled in choices) or any(node.target is dynamo.choose_sdpa for node in calls):
        return None
    if any(map(dynamo.launch_of, calls)):  # a Triton launch may write to a mask, and changes no version
        return None
    rewriter = _Rewriter(trains=any(getattr(tensor_of(node), "requires_grad", False) for node in calls))
    rewriter.rewrite(module)
    return "; ".join(f"attention {how}: {count}" for how, count in rewriter.done.items()) or None


def _calls_in(module: GraphModule) -> Iterator[Node]:
    yield from (node for node in module.graph.nodes if node.op.startswith("call_"))
    for body in dynamo.bodies_of(module).values():
        yield from _calls_in(body)


def _suits_kernels(out: Tensor, keys: int) -> bool:
    scores = math.prod(out.shape[:3]) * keys
    fewest = _FEWEST_SCORES if isinstance(scores, int) else _FEWEST_VARYING_SCORES
    return triton_shared_memory(out) > 0 and tuned(scores) >= fewest and covers(out)


def _beats_pytorch(out: Tensor, keys: int, call: Call) -> bool:
    """For a call that has no mask."""
    return has_hopper(out) and (call.dropout_p > 0 or tuned(keys) >= _FEWEST_PLAIN_KEYS)


class _Rewriter:
    def __init__(self, trains: bool) -> None:
        self.done: collections.Counter[str] = collections.Counter()
        self._trains = trains
        self._passed: Passed = {}
        self._shapes: dict[Hashable, Shape | None] = {}
        self._summaries: dict[Hashable, list[Node]] = {}

    def rewrite(self, module: GraphModule) -> None:
        before = self.done.total()
        for node in list(module.graph.nodes):
            call = pattern.read_call(node)
            # A reentrant checkpoint's first pass has no gradients, and must drop the same weights as its second.
            if call and (self._trains or call.dropout_p):
                with module.graph.inserting_before(node):
                    self._rewrite_call(node, call)
        for name, body in dynamo.bodies_of(module).items():
            callers = [user for held in module.graph.find_nodes(op="get_attr", target=name) for user in held.users]
            inputs = body.graph.find_nodes(op="placeholder")
            if len(callers) == 1 and len(callers[0].args) == 1 + len(inputs):
                self._passed |= zip(inputs, callers[0].args[1:], strict=True)
            self.rewrite(body)
        if self.done.total() > before:
            module.recompile()

    def _rewrite_call(self, node: Node, given: Call) -> None:
        out = tensor_of(node)
        keys = tensor_of(given.key).shape[2]
        if not _suits_kernels(out, keys):
            return
        is_by_position = out.transpose(1, 2).is_contiguous() or pattern.is_read_by_position(node)
        if not (is_by_position or out.is_contiguous()):
            return
        call = self._without_known_mask(given)
        if call.attn_mask and not self._can_summarise(call.attn_mask):
            return
        is_ours = bool(call.attn_mask) or _beats_pytorch(out, keys, call)
        if not is_ours and call == given:
            return
        repeats = [pattern.repeating_steps(operand) for operand in (call.key, call.value)]
        call = _with_grouped_heads(call, repeats)
        result = self._add_ours(node, call) if is_ours else _add_unmasked(node, call)
        node.replace_all_uses_with(_add_layout(result, is_by_position))
        for step in dict.fromkeys([node, *repeats[0], *repeats[1]]):
            if not step.users:
                node.graph.erase_node(step)
        self.done[_OURS if is_ours else _UNMASKED] += 1

    def _mask_and_lengths(self, mask: Node, call: Call) -> Hashable:
        """Returns the same for calls whose masks are sure to be the same."""
        lengths = [str(tensor_of(operand).shape[2]) for operand in (call.query, call.key)]
        return object() if dynamo.was_updated(mask) else (mask, *lengths)

    def _without_known_mask(self, call: Call) -> Call:
        if call.attn_mask is None:
            return call
        name = self._mask_and_lengths(self._passed.get(call.attn_mask, call.attn_mask), call)
        if name not in self._shapes:
            lengths = [tensor_of(operand).shape[2] for operand in (call.query, call.key)]
            self._shapes[name] = pattern.known_shape(call.attn_mask, lengths[0], lengths[1], self._passed)
        shape = self._shapes[name]
        return call._replace(attn_mask=None, is_causal=shape is Shape.CAUSAL) if shape else call

    def _can_summarise(self, mask: Node) -> bool:
        example = tensor_of(mask)
        is_boolean = example.dtype == torch.bool or pattern.only_hides(mask, self._passed)
        return is_boolean and not example.requires_grad and pattern.is_shared_by_heads(example)

    def _summary(self, mask: Node, call: Call) -> list[Node]:
        """Each checkpointed graph gets its own, and AOTAutograd then merges them."""
        name = self._mask_and_lengths(mask, call)
        if name not in self._summaries:
            graph = mask.graph
            seen = mask if tensor_of(mask).dtype == torch.bool else add_call(graph, operator.eq, mask, 0)
            summary = add_call(graph, summarised, seen, call.query, call.key)
            self._summaries[name] = [add_call(graph, operator.getitem, summary, field) for field in range(2)]
        return self._summaries[name]

    def _add_ours(self, node: Node, call: Call) -> Node:
        summary: list[Any] = self._summary(call.attn_mask, call) if call.attn_mask else [None, None]
        seed = add_call(node.graph, random_seed, call.query) if call.dropout_p else None
        operands: tuple[Any, ...] = (*call[:3], 0)
        key_heads = tensor_of(call.key).shape[1]
        if isinstance(key_heads, int) and (source := pattern.packed_source(call)):
            operands = (add_call(node.graph, as_heads, source, call.query), None, None, key_heads)
        return add_call(node.graph, attended, *operands, *summary, seed, tensor_of(node).dtype, *call[4:7])


def _with_grouped_heads(call: Call, repeats: list[list[Node]]) -> Call:
    """Reads the keys and values from before their heads were repeated."""
    if not all(repeats):
        return call
    sources = [steps[-1].all_input_nodes[0] for steps in repeats]
    if len({str(tensor_of(source).shape[1]) for source in sources}) > 1:
        return call
    graph = call.key.graph
    key, value = (add_call(graph, aten.squeeze.dim, one, 2) if tensor_of(one).ndim == 5 else one for one in sources)
    return call._replace(key=key, value=value)


def _add_unmasked(node: Node, call: Call) -> Node:
    result = node.graph.node_copy(node)
    result.args = call[:6]
    result.kwargs = {"scale": call.scale, "enable_gqa": True}
    return result


def _add_layout(heads: Node, is_by_position: bool) -> Node:
    """Later views depend on the layout. This copies nothing if it is right already."""
    graph = heads.graph
    if not is_by_position:
        return add_call(graph, aten.contiguous.default, heads)
    dense = add_call(graph, aten.contiguous.default, add_call(graph, torch.transpose, heads, 1, 2))
    return add_call(graph, torch.transpose, dense, 1, 2)
