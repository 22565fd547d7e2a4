"""Chooses among a graph's regions, and puts their passes in their places."""

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from kernelarc.compiler.codegen.bundle import PACKAGE
from kernelarc.compiler.codegen.row_passes import module_of
from kernelarc.compiler.interpreter import replay
from kernelarc.compiler.ir import Code, Kernel, operation, value
from kernelarc.compiler.patterns.constants import constant_nodes
from kernelarc.compiler.program import Program, in_order
from kernelarc.compiler.rows.regions import Region, call_of, moves_nothing
from kernelarc.compiler.rows.scheduling import better_orders
from kernelarc.compiler.schedule.segments import AS_IT_IS, body, is_generated
from kernelarc.device.target import SHARED_MEMORY, Target
from kernelarc.ops.operators import Generated
from kernelarc.ops.rows import ROW_PASS
from kernelarc.problem.candidate import content_hash
from kernelarc.problem.recipe import Knobs

RUN = Kernel("kernels.rows.row_pass", "run", ROW_PASS)
_FEW_BYTES = 128 << 10
_LARGE_BYTES = 8 << 20  # a pass that moves fewer takes little longer than its launch


def has_row_kernels(target: Target) -> bool:
    """They need clusters, and as much shared memory as Hopper has."""
    return target.capability >= 90 and target.shared_memory >= SHARED_MEMORY[90]


def gaining(regions: Sequence[Region]) -> list[Region]:
    """Leaves out a small pointwise call that is alone, which PyTorch launches sooner, and work on mere scalars."""

    def gains(region: Region) -> bool:
        is_more_than_a_call = len(region.own) > 1 or region.schedule.reduces
        has_axes = any(value(node).ndim for node in region.inputs)
        return has_axes and (is_more_than_a_call or region.schedule.moved_bytes >= _FEW_BYTES)

    return [region for region in regions if gains(region) and not _may_copy_nothing(region)]


def _may_copy_nothing(region: Region) -> bool:
    """Attention's kernels choose their result's layout as they run, and usually the one that is asked for next."""
    if len(region.own) > 1 or operation(region.own[0]) not in ("contiguous", "reshape"):
        return False
    return all("attention" in _name_of(call_of(_behind_views(source))) for source in region.inputs)


def _name_of(call: Node) -> str:
    return call.target.module if isinstance(call.target, Kernel) else operation(call)


def _is_large(region: Region) -> bool:
    return region.schedule.moved_bytes >= _LARGE_BYTES


def beating_inductor(regions: Sequence[Region]) -> list[Region]:
    """Returns the large ones that reduce. Inductor is as quick on the rest, and fuses a draw with whatever reads it."""

    def is_drawn(node: Node) -> bool:
        return "inductor_random" in str(_behind_views(node).target)

    large = [region for region in regions if region.schedule.reduces and _is_large(region)]
    return [region for region in large if not any(map(is_drawn, region.inputs))]


def self_contained(program: Program, regions: Sequence[Region]) -> list[Region]:
    """Returns those that Inductor would not fuse with some further call, such as a gather, a transpose or a write.

    Where it has any other call to compile, it also keeps the tiny regions, which no kernel could make quicker.
    """
    apart = {call for region in regions for call in region.calls} | constant_nodes(program)

    def is_fused(node: Node) -> bool:
        call = call_of(node)
        return node not in apart and (_chooses_a_layout(call) or (bool(operation(call)) and is_generated(call)))

    def is_cut_short(region: Region) -> bool:
        elements = region.schedule.rows * region.schedule.columns
        neighbours = {node: [_behind_views(node)] for node in region.inputs}
        if not region.schedule.reduces_both_ways:  # such a pass gains more than its readers could by joining it
            neighbours |= region.results
        weighty = [node for node in neighbours if not _is_large(region) or 4 * value(node).numel() >= elements]
        return any(is_fused(neighbour) for node in weighty for neighbour in neighbours[node])

    if any(is_fused(node) and not moves_nothing(node) for node in body(program)):
        regions = [region for region in regions if region.schedule.moved_bytes >= _FEW_BYTES]
    return [region for region in regions if not is_cut_short(region)]


def _chooses_a_layout(call: Node) -> bool:
    """Around a convolution, tensors may turn out to have their channels last. A pass keeps the reference's order."""
    return "conv" in _name_of(call) and not call.meta.get(AS_IT_IS)


def _behind_views(node: Node) -> Node:
    while moves_nothing(node):
        node = node.all_input_nodes[0]
    return node


def _plain(region: Region) -> Callable[..., list[Tensor]]:
    calls = replay(region.inputs, region.calls, list(region.results))
    buffers = [buffer for _, buffer in region.schedule.outline.results]

    def function(*inputs: Tensor) -> list[Tensor]:
        pairs = zip(calls(*inputs), buffers, strict=True)
        return [result.new_empty_strided(shape, strides).copy_(result) for result, (shape, strides, _) in pairs]

    return function


def _carried(program: Program, region: Region) -> Code:
    source = module_of(region.schedule, PACKAGE)
    module = f"rows_{content_hash(source)}"
    program.files[f"{module}.py"] = source
    return Code(f"{module}.PASS", Generated(module_of(region.schedule, "kernelarc"), "PASS", _plain(region)))


def use_passes(program: Program, regions: Sequence[Region], knobs: Knobs) -> bool:
    """Replaces the last first, so that no input has been replaced before it is used."""
    carried = [_carried(program, region) for region in regions]
    for region, code in zip(reversed(regions), reversed(carried), strict=True):
        buffers = [buffer for _, buffer in region.schedule.outline.results]
        like = [torch.empty_strided(shape, strides, dtype=dtype, device="meta") for shape, strides, dtype in buffers]
        with program.before(region.own[-1]):
            inputs = list(region.inputs)
            for number, order in better_orders(region.schedule).items():
                inputs[number] = in_order(program, inputs[number], order)
            call = program.call(RUN, code, inputs, like=like, **knobs)  # type: ignore[arg-type]
            results = [program.call(operator.getitem, call, index, like=one) for index, one in enumerate(like)]
        for old, new in zip(region.results, results, strict=True):
            old.replace_all_uses_with(new)
    if regions:
        program.restore_order()
        program.prune()
    return bool(regions)
