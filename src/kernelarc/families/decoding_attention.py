"""A decoding step's attention as one launch, with the norm and rotation of its heads and the write to its cache."""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.effects import aliased_operands
from kernelarc.compiler.ir import Kernel, argument, aten, is_number, is_symbolic, tensor_argument, value
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.patterns.cache_writes import CacheWrite, write_before
from kernelarc.compiler.patterns.heads import before_views, unrepeated_pair
from kernelarc.compiler.patterns.norms import norm_ending_at
from kernelarc.compiler.patterns.rotary import Rotation, rotation_at
from kernelarc.compiler.patterns.softmax_chain import Attention, match
from kernelarc.compiler.program import Program
from kernelarc.compiler.symbolic import tuned
from kernelarc.families.attention_calls import fill_for_false
from kernelarc.kernels.attention import decoding_launch
from kernelarc.kernels.attention.decoding import Scoring
from kernelarc.ops import decoding_attention as operators
from kernelarc.problem.recipe import Knobs

_MODULE = "kernels.attention.decoding"
_FIND_SPANS = Kernel(_MODULE, "find_spans", operators.MASK_SPANS)
_ATTEND = Kernel(_MODULE, "attend", operators.DECODING_ATTENTION)
_APPEND_AND_ATTEND = Kernel(_MODULE, "append_and_attend", operators.APPENDING_ATTENTION)
_LARGEST_FP32 = torch.finfo(torch.float32).max
_UNDERFLOW = 128.0  # so far under its row's peak, a score has a weight of zero
_SMALL_CACHE_BYTES = 1 << 20  # of a layer. To read it all is quicker than to find its filled part


class _Call(NamedTuple):
    query: Node
    key: Node
    values: Node
    mask: Node | None
    scoring: Scoring
    reach: float  # by how much two scores may differ before they are masked
    marks_hidden: bool = False


def _has_one_query(query: Node) -> bool:
    shape = value(query).shape
    if len(shape) != 4 or is_symbolic(shape[1:]) or value(query).dtype not in decoding_launch.TYPES:
        return False
    return shape[2] == 1 and decoding_launch.covers_size(shape[3]) and bool(value(query).numel() > 0)


def _fused(program: Program, node: Node) -> _Call | None:
    query, key, values, mask = (argument(node, name) for name in ("query", "key", "value", "attn_mask"))
    if not _has_one_query(query) or argument(node, "dropout_p") or argument(node, "is_causal"):
        return None
    dtype = value(query).dtype
    size = value(query).shape[3]
    scale = size**-0.5 if argument(node, "scale") is None else argument(node, "scale")
    if not (is_number(scale) and 0 < scale < _LARGEST_FP32):
        return None
    scoring = Scoring(float(scale), hidden_row=0.0)
    if mask is not None and value(mask).dtype == torch.bool:  # it hides a key whatever its score
        fill = fill_for_false(program.target.device, dtype, size)
        return _Call(query, key, values, mask, scoring._replace(fill=fill, adds_fill=True), 0.0)
    return _Call(query, key, values, mask, scoring, 2 * scoring.scale * _LARGEST_FP32)


def _written_out(program: Program, found: Attention) -> _Call | None:
    query, keys, values = found.operands
    masks = found.masks
    dtype = value(query).dtype
    if not _has_one_query(query) or len(masks) > 1 or not found.dtypes <= {dtype, torch.float32}:
        return None
    # The reference is not finite where a product overflows its dtype.
    reach = 2 * found.scale * (torch.finfo(dtype).max if found.under_tanh is None else 1)
    call = _Call(query, program.transposed(keys), values, None, Scoring(found.scale, found.under_tanh), reach)
    if not masks:
        return call
    [mask] = masks
    if mask.fill is not None:
        scoring = call.scoring._replace(fill=mask.fill)
        return call._replace(mask=mask.node, scoring=scoring, marks_hidden=mask.marks_hidden)
    if mask.scale != 1 or not value(mask.node).is_floating_point():
        return None
    return call._replace(mask=mask.node, scoring=call.scoring._replace(rounds=dtype in mask.dtypes))


def _fits(call: _Call) -> bool:
    """Batches and lengths that are not broadcast are equal in any valid call, though each may have its own symbol."""
    query, key, values = map(value, call[:3])
    if not (key.ndim == values.ndim == 4 and query.dtype == key.dtype == values.dtype and key.numel() > 0):
        return False
    if is_symbolic(key.shape[1]) or key.shape[1] != values.shape[1] or query.shape[1] % key.shape[1]:
        return False
    if values.shape[3] != query.shape[3] or len({bool(one.shape[0] == 1) for one in (query, key, values)}) > 1:
        return False
    mask = None if call.mask is None else value(call.mask)
    return mask is None or (1 <= mask.ndim <= 4 and mask.dtype in (torch.bool, query.dtype, torch.float32))


def _reshaped(program: Program, node: Node, shape: list[Any]) -> Node:
    """The first size follows from the others, so its symbol is never compared with another."""
    is_alike = value(node).ndim == len(shape) and list(value(node).shape[1:]) == shape[1:]
    return node if is_alike else program.call(aten.reshape.default, node, [-1, *shape[1:]])


class _Masks:
    """Layers share their mask, so each is prepared and searched once."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._prepared: dict[tuple[Node, str, bool], Node] = {}
        self._spans: dict[tuple[Node, float, float], Node] = {}

    def prepared(self, call: _Call) -> Node | None:
        """Returns the mask with four axes. A boolean one marks the visible keys."""
        if call.mask is None:
            return None
        shape = [1] * (4 - value(call.mask).ndim) + list(value(call.mask).shape)
        source = before_views(call.mask)
        key = (source, str(shape), call.marks_hidden)
        if key not in self._prepared:
            mask = _reshaped(self._program, source, shape)
            self._prepared[key] = self._program.call(aten.logical_not.default, mask) if call.marks_hidden else mask
        return self._prepared[key]

    def spans(self, call: _Call) -> Node | None:
        mask = self.prepared(call)
        cache = value(call.key)
        if mask is None or value(mask).shape[3] == 1:
            return None
        if not is_symbolic(cache.shape) and 2 * cache.numel() * cache.itemsize <= _SMALL_CACHE_BYTES:
            return None
        gap = call.reach + _UNDERFLOW
        key = (mask, call.scoring.fill, gap if gap < _LARGEST_FP32 else math.inf)
        if key not in self._spans:
            like = value(mask).new_empty([value(mask).shape[0], 2], dtype=torch.int32)
            self._spans[key] = self._program.call(_FIND_SPANS, *key, like=like)
        return self._spans[key]


def _call_at(program: Program, node: Node) -> _Call | None:
    if node.target is aten.scaled_dot_product_attention.default:
        return _fused(program, node)
    found = match(node, may_be_capped=True)
    return _written_out(program, found) if found else None


def _owners(node: Node) -> set[Node]:
    """Returns the nodes that made the memory which it may share."""
    owners = set()
    waiting = [node]
    while waiting:
        current = waiting.pop()
        operands = aliased_operands(current)
        waiting += operands
        if not operands:
            owners.add(current)
    return owners


def _is_first_reader(call: Node, cache: Node, write: CacheWrite) -> bool:
    """Whether the write can wait for this call, which takes `cache`, a view of the written version."""
    reader = call
    while cache is not write.version:
        if len(cache.users) > 1:
            return False
        reader = cache
        cache = tensor_argument(cache, 0)
    return all(user is reader or user > call for user in write.version.users)


def _table(program: Program, table: Node, rotation: Rotation, batch: int) -> Node | None:
    """Returns it as [batch or 1, 1, 1, numbers], if all heads of a sequence turn alike."""
    *outer, turned = value(table).shape
    source = value(rotation.source)
    has_batch = value(table).ndim == source.ndim and tuned(source.shape[0]) == tuned(batch)
    rows = outer.pop(0) if has_batch else 1
    if any(size != 1 for size in outer) or turned % 16:
        return None
    return _reshaped(program, before_views(table), [rows, 1, 1, turned])


def _unrotated(program: Program, heads: list[Node], batch: int) -> tuple[list[Node], dict[str, Any]]:
    """Returns the query and the key from before they were rotated alike, and the tables."""
    of_query, of_key = (rotation_at(before_views(one)) for one in heads)
    if of_query is None or of_key is None:
        return heads, {}
    tables = {}
    for name in ("cos", "sin"):
        if before_views(getattr(of_query, name)) is not before_views(getattr(of_key, name)):
            return heads, {}
        both = [_table(program, getattr(one, name), one, batch) for one in (of_query, of_key)]
        if None in both:
            return heads, {}
        tables[name] = both[0]
    return [of_query.source, of_key.source], tables


def _unnormed(heads: list[Node]) -> tuple[list[Node], dict[str, Any]]:
    """Returns the query and the key from before they were normed alike, and the norm."""
    of_query, of_key = (norm_ending_at(before_views(one)) for one in heads)
    if of_query is None or of_key is None or of_query.norm != of_key.norm or of_query.norm.is_centred:
        return heads, {}
    if any(one.weight is None or one.bias is not None for one in (of_query, of_key)):
        return heads, {}
    options = {"query_weight": of_query.weight, "key_weight": of_key.weight, "norm": of_query.norm}
    return [of_query.source, of_key.source], options


def _are_alike(of_keys: CacheWrite, of_values: CacheWrite) -> bool:
    positions = [write.position and before_views(write.position) for write in (of_keys, of_values)]
    return positions[0] is positions[1]


def _take_writes(program: Program, call: Node) -> None:
    """Has an attention call do the writes to its caches, and all that it can of the work on the heads before them."""
    query, key_cache, value_cache, mask, spans, scoring = call.args
    assert isinstance(query, Node) and isinstance(key_cache, Node) and isinstance(value_cache, Node)
    of_keys = write_before(key_cache)
    of_values = write_before(value_cache)
    if of_keys is None or of_values is None or not _are_alike(of_keys, of_values):
        return
    if not (_is_first_reader(call, key_cache, of_keys) and _is_first_reader(call, value_cache, of_values)):
        return
    batch, heads, _, size = value(query).shape
    kv_heads = value(key_cache).shape[1]
    if of_keys.position is None and heads > decoding_launch.HELD_HEADS * kv_heads:
        return
    pair, rotation = _unrotated(program, [query, of_keys.heads(program)], batch)
    pair, norm = _unnormed(pair)
    new = [before_views(one) for one in (*pair, of_values.heads(program))]
    options = {"position": of_keys.position, "mask": mask, "spans": spans if of_keys.position else None}
    options |= rotation | norm
    operands = [one for one in (*new, *options.values()) if isinstance(one, Node)]
    written = [_owners(write.version) for write in (of_keys, of_values)]
    if written[0] & written[1] or any(_owners(one) & (written[0] | written[1]) for one in operands):
        return
    counts = (heads, kv_heads, kv_heads)
    fused = program.call(
        _APPEND_AND_ATTEND,
        *(_reshaped(program, one, [batch, count, 1, size]) for one, count in zip(new, counts, strict=True)),
        key_cache=of_keys.cache(program),
        value_cache=of_values.cache(program),
        scoring=scoring,
        **options,
        like=value(call),
    )
    for write in (of_values, of_keys):
        old = write.call
        fused.append(write.version)
        write.version.update_arg(1, fused)
        old.graph.erase_node(old)
    call.replace_all_uses_with(fused)


def _use_kernel(program: Program, _: Knobs) -> bool:
    masks = _Masks(program)
    calls = []
    for node in program.nodes:
        with program.before(node):
            call = _call_at(program, node)
            if call is None or not _fits(call):
                continue
            key, values = unrepeated_pair(program, call.key, call.values)
            call = call._replace(key=key, values=values)
            operands = (call.query, call.key, call.values, masks.prepared(call), masks.spans(call), call.scoring)
            calls.append(program.call(_ATTEND, *operands, like=value(node).new_empty(value(node).shape)))
        program.replace(node, calls[-1])
    program.prune()
    for attention in calls:
        with program.before(attention):
            _take_writes(program, attention)
    program.prune()
    return bool(calls)


DECODING_ATTENTION = Move(
    "decoding_attention",
    "one query's attention over the filled part of its cache, with the rotation and the write, as one launch",
    _use_kernel,
    runs_on=lambda target: target.is_hopper,
    phase=Phase.DECODING,
    strategy="fusion",
)
