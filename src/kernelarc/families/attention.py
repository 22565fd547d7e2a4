"""Written-out attention as one call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.ir import Kernel, argument, aten, is_symbolic, value
from kernelarc.compiler.move import KnobValues, Move, Phase, each_alone
from kernelarc.compiler.patterns import fused_masks
from kernelarc.compiler.patterns.heads import unrepeated_pair
from kernelarc.compiler.patterns.products import SETTLED
from kernelarc.compiler.patterns.softmax_chain import Attention, causal_fill, match
from kernelarc.compiler.program import Program
from kernelarc.ops.softmax_attention import FUSED_ATTENTION, WRITTEN_OUT_ATTENTION
from kernelarc.problem.recipe import Knobs

_FUSED = Kernel("kernels.attention.fused", "attention", FUSED_ATTENTION)
_BLOCKED = Kernel("kernels.attention.blocked", "attention", WRITTEN_OUT_ATTENTION, needs_gpu=False)
_LARGEST_FUSED_SIZE = 256
_FEW_QUERIES = 16
_FEW_HEADS = 64  # over the whole batch
_MANY_KEYS = 1024


def _rewrite(program: Program, replacement: Callable[[Attention], Node | None]) -> bool:
    changed = False
    for node in program.nodes:
        if not (found := match(node)):
            continue
        with program.before(node):
            attended = replacement(found)
        if attended:
            program.replace(node, attended)
            changed = True
    program.prune()
    return changed


def _has_causal_kernel(program: Program, found: Attention) -> bool:
    """Such a kernel overwrites hidden scores. Without one PyTorch adds `-inf` to them, which does not hide a NaN."""
    query, keys, values = map(value, found.operands)
    size = query.shape[-1]
    is_plain = value(found.result).ndim <= 4 and query.shape[-2:] == values.shape[-2:]
    if not (is_plain and query.stride(-1) == keys.stride(-2) == values.stride(-1) == 1):
        return False
    return not program.target.is_gpu or (size % 8 == 0 and size <= _LARGEST_FUSED_SIZE and query.itemsize == 2)


def _call_sdpa(program: Program, operands: list[Node], backend: Any, **options: Any) -> Node:
    # Only the backends for 16 bits share keys between heads, and not all of them under a mask.
    may_group = program.target.is_gpu and backend != "efficient" and value(operands[0]).itemsize == 2
    if may_group and len(operands) == 3 and value(operands[0]).ndim == 4:
        operands = [operands[0], *unrepeated_pair(program, *operands[1:])]
        if value(operands[1]).shape[1] < value(operands[0]).shape[1]:
            options["enable_gqa"] = True
    if backend == "default":
        return program.call(aten.scaled_dot_product_attention.default, *operands, **options)
    return program.call(_FUSED, *operands, **options, backend=backend)


def _would_idle_the_gpu(scores: torch.Tensor) -> bool:
    """The library's FP32 kernel gives all keys of a head to one block. Two plain matmuls spread them out."""
    if is_symbolic(scores.shape):
        return False
    *batch, queries, keys = scores.shape
    return queries <= _FEW_QUERIES and keys >= _MANY_KEYS and math.prod(batch) <= _FEW_HEADS


def _as_sdpa(program: Program, found: Attention, backend: Any) -> Node | None:
    result = value(found.result)
    shape = found.shape
    dtype = torch.promote_types(value(found.product).dtype, result.dtype)
    batch = [1] * (4 - len(shape)) + list(shape[:-2])  # the fused kernels want batch and head axes
    fill = causal_fill(program, found)
    is_exact = not found.masks or (fill == -math.inf and _has_causal_kernel(program, found))
    if program.target.is_gpu and dtype == torch.float32:  # that kernel splits each number in two, and infinity into NaN
        is_exact = False
        if _would_idle_the_gpu(value(found.product)):
            return None
    if not (is_exact or fused_masks.can_repair(program, found)):
        return None

    def spread(operand: Node, last_two: Sequence[int]) -> Node:
        full = [*batch, *last_two]
        return operand if list(value(operand).shape) == full else program.call(aten.expand.default, operand, full)

    query, keys, values = found.operands
    operands = [program.cast(operand, dtype) for operand in (query, program.transposed(keys), values)]
    operands = [spread(operand, value(operand).shape[-2:]) for operand in operands]
    options: dict[str, Any] = {"scale": found.scale}
    doubts: list[Node] = []
    if fill is not None:
        options["is_causal"] = True
        doubts = fused_masks.where_hidden_keys_count(program, found, fill)
    elif found.masks:
        if backend == "flash":  # it takes no mask
            return None
        mask, doubts = fused_masks.as_one_mask(program, found, dtype)
        operands.append(spread(mask, shape[-2:]))
    like = result.new_empty([*batch, *result.shape[-2:]], dtype=dtype)
    attended = _call_sdpa(program, operands, backend, like=like, **options)
    if len(shape) < 4:
        attended = program.call(aten.reshape.default, attended, list(result.shape))
    attended = program.cast(attended, result.dtype)
    return attended if is_exact else fused_masks.repaired(program, found, attended, doubts)


def _may_run_on(node: Node, backend: Any) -> bool:
    """Whether it is a model's own call, which could take that backend. Backends differ on a wholly hidden row."""
    if backend == "default" or node.target is not aten.scaled_dot_product_attention.default or node.meta.get(SETTLED):
        return False
    if backend == "efficient" and argument(node, "enable_gqa"):
        return False
    return value(node).itemsize == 2 and argument(node, "attn_mask") is None and not argument(node, "dropout_p")


def _use_sdpa(program: Program, knobs: Knobs) -> bool:
    backend = knobs["backend"]
    calls = [node for node in program.nodes if _may_run_on(node, backend)]
    for node in calls:
        operands = [argument(node, name) for name in ("query", "key", "value")]
        options = {name: argument(node, name) for name in ("is_causal", "scale", "enable_gqa")}
        with program.before(node):
            call = program.call(_FUSED, *operands, like=value(node), **options, backend=backend)
        program.replace(node, call)
    return _rewrite(program, lambda found: _as_sdpa(program, found, backend)) or bool(calls)


def _sdpa_knobs(programs: Sequence[Program]) -> KnobValues:
    if not programs[0].target.is_gpu:
        return {"backend": ["default"]}
    found = [chain for program in programs for node in program.nodes if (chain := match(node))]
    sixteen_bit = all(value(chain.product).itemsize == 2 for chain in found)
    return {"backend": ["default", *(["cudnn", "flash", "efficient"] if sixteen_bit else [])]}


def _in_blocks(program: Program, found: Attention, block: Any) -> Node:
    query, keys, values = found.operands
    operands = (query, program.transposed(keys), values)
    like = value(found.result)
    fill = causal_fill(program, found)
    if fill is None:
        return program.call(_BLOCKED, *operands, found.kernel_steps, like=like, block=block)
    steps = [step for step in found.kernel_steps if step[0] == "scale"]
    attended = program.call(_BLOCKED, *operands, steps, like=like, is_causal=True, block=block)
    if fill == -math.inf:
        return attended
    return fused_masks.repaired(program, found, attended, fused_masks.where_hidden_keys_count(program, found, fill))


def _use_blocks(program: Program, knobs: Knobs) -> bool:
    return _rewrite(program, lambda found: _in_blocks(program, found, knobs["block"]))


SDPA = Move(
    "sdpa",
    "written-out attention as `scaled_dot_product_attention`, on cuDNN or another backend",
    _use_sdpa,
    slot="attention",
    knobs=_sdpa_knobs,
    priors=lambda programs: each_alone(_sdpa_knobs(programs)),
    phase=Phase.ATTENTION,
)
BLOCKED_ATTENTION = Move(
    "blocked_attention",
    "written-out attention a block of queries at a time, skipping what a causal mask hides",
    _use_blocks,
    slot="attention",
    runs_on=lambda target: not target.is_gpu,
    knobs=lambda _: {"block": [16, 32, 64, 128, 256]},
    priors=lambda _: [{"block": 128}],
    phase=Phase.ATTENTION,
)
