"""Written-out attention as one call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from kernelarc.moves.heads import unrepeated_pair
from kernelarc.moves.move import KnobValues, Move
from kernelarc.moves.program import Kernel, Program, aten, value
from kernelarc.moves.softmax_chain import is_causal, mask_node, match
from kernelarc.store.records import Knobs


def _rewrite(program: Program, call: Callable[..., Node]) -> bool:
    changed = False
    for node in program.nodes:
        if not (found := match(node)):
            continue
        result, shape = value(node), value(found.scores).shape
        dtype = torch.promote_types(value(found.scores).dtype, result.dtype)
        batch = [1] * (4 - len(shape)) + list(shape[:-2])  # the fused kernels want batch and head axes

        def spread(operand: Node, last_two: Sequence[int], batch: list[int] = batch) -> Node:
            full = [*batch, *last_two]
            return operand if list(value(operand).shape) == full else program.call(aten.expand.default, operand, full)

        with program.before(node):
            query, keys, values = found.operands
            operands = [program.cast(operand, dtype) for operand in (query, program.transposed(keys), values)]
            operands = [spread(operand, value(operand).shape[-2:]) for operand in operands]
            options: dict[str, Any] = {"scale": found.scale}
            if is_causal(program, found):
                options["is_causal"] = True
            elif found.masks:
                operands.append(spread(mask_node(program, found.masks, dtype), shape[-2:]))
            attended = call(*operands, like=result.new_empty([*batch, *result.shape[-2:]], dtype=dtype), **options)
            if len(shape) < 4:
                attended = program.call(aten.reshape.default, attended, list(result.shape))
            attended = program.cast(attended, result.dtype)
        program.replace(node, attended)
        changed = True
    program.prune()
    return changed


def _use_sdpa(program: Program, knobs: Knobs) -> bool:
    def call(*operands: Node, **options: Any) -> Node:
        # Only the backends for 16 bits share keys between heads, and not all of them under a mask.
        may_group = program.target.is_gpu and knobs["backend"] != "efficient" and value(operands[0]).itemsize == 2
        if may_group and len(operands) == 3 and value(operands[0]).ndim == 4:
            operands = (operands[0], *unrepeated_pair(program, *operands[1:]))
            options |= {"enable_gqa": True} if value(operands[1]).shape[1] < value(operands[0]).shape[1] else {}
        if knobs["backend"] == "default":
            return program.call(aten.scaled_dot_product_attention.default, *operands, **options)
        kernel = Kernel("kernels.attention.fused", "attention")
        return program.call(kernel, *operands, **options, backend=knobs["backend"])

    return _rewrite(program, call)


def _sdpa_knobs(programs: Sequence[Program]) -> KnobValues:
    if not programs[0].target.is_gpu:
        return {"backend": ["default"]}
    found = [chain for program in programs for node in program.nodes if (chain := match(node))]
    sixteen_bit = all(value(chain.scores).itemsize == 2 for chain in found)
    return {"backend": ["default", *(["cudnn", "flash", "efficient"] if sixteen_bit else [])]}


def _use_blocks(program: Program, knobs: Knobs) -> bool:
    kernel, block = Kernel("kernels.attention.blocked", "attention"), knobs["block"]
    return _rewrite(program, lambda *operands, **options: program.call(kernel, *operands, **options, block=block))


SDPA = Move(
    "sdpa",
    "written-out attention as `scaled_dot_product_attention`, on cuDNN or another backend",
    _use_sdpa,
    slot="attention",
    knobs=_sdpa_knobs,
)
BLOCKED_ATTENTION = Move(
    "blocked_attention",
    "written-out attention a block of queries at a time, skipping what a causal mask hides",
    _use_blocks,
    slot="attention",
    runs_on=lambda target: not target.is_gpu,
    knobs=lambda _: {"block": [16, 32, 64, 128, 256]},
    priors=lambda _: [{"block": 128}],
)
