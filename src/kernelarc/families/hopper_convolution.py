"""16-bit convolutions, dense and depthwise, each with its epilogue as one CUDA kernel that has the channels last."""

import math

from torch.fx import Node

from kernelarc.compiler.ir import Kernel, value
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.passes.convolution_chains import WEIGHT_ORDER
from kernelarc.compiler.patterns.fused_convolutions import (
    FusedConvolution,
    channels_last_order,
    fused_convolution,
    with_channels_last,
)
from kernelarc.compiler.program import Program
from kernelarc.compiler.symbolic import tuned
from kernelarc.kernels.convolution import relayout, tilings
from kernelarc.kernels.convolution.dense import GROUP_WIDTHS, sizes_of
from kernelarc.ops.convolutions import CHANNELS_LAST_CONVOLUTION
from kernelarc.problem.recipe import Knobs

DENSE = Kernel("kernels.convolution.dense", "convolution", CHANNELS_LAST_CONVOLUTION)
DEPTHWISE = Kernel("kernels.convolution.depthwise", "convolution", CHANNELS_LAST_CONVOLUTION)
_RANKS = range(6)
_MOST_ELEMENTS = 1 << 30  # the kernels count pixels, and the elements of a weight or a gathered sample, in 32 bits
_MOST_STRIDE = 8  # the copy engine's limit, as is the next
_MOST_REACH = 127
_MOST_GATHERED_TERMS = 2048
_MOST_PADDED_TAPS = 15  # of a gathered axis, each of which has a bit
_MOST_DEPTHWISE_TAPS = 81  # its loops are unrolled


def _sizes(fused: FusedConvolution) -> tilings.Sizes:
    out = list(map(tuned, value(fused.node).shape))
    weight = list(map(tuned, value(fused.convolution.weight).shape))
    return sizes_of(out, weight, fused.convolution.groups > 1)


def _dense_kernel_covers(fused: FusedConvolution) -> bool:
    outputs, inputs, *window = value(fused.convolution.weight).shape
    groups = fused.convolution.groups
    if groups > 1 and not (inputs in GROUP_WIDTHS and outputs == groups * inputs):
        return False
    if outputs % 8 or math.prod(window) > relayout.MOST_TAPS or tilings.is_quicker_on_cudnn(_sizes(fused)):
        return False
    sides = list(zip(fused.axes, window, strict=True))
    if relayout.order_for(inputs) == relayout.GATHERED:
        has_bits = all(taps <= _MOST_PADDED_TAPS or before == after == 0 for (_, before, after, _), taps in sides)
        return has_bits and inputs * math.prod(window) <= _MOST_GATHERED_TERMS
    return all(
        stride <= _MOST_STRIDE and max(before, after, (taps - 1) * dilation) <= _MOST_REACH
        for (stride, before, after, dilation), taps in sides
    )


def _depthwise_kernel_covers(fused: FusedConvolution) -> bool:
    window = fused.convolution.window
    spans = [(taps - 1) * dilation + stride for (stride, _, _, dilation), taps in zip(fused.axes, window, strict=True)]
    return fused.convolution.groups % 2 == 0 and math.prod(spans) <= _MOST_DEPTHWISE_TAPS


def _is_covered(program: Program, fused: FusedConvolution) -> bool:
    if len(fused.axes) > 2 or not fused.has_known_sizes(program):
        return False
    # A kernel gains nothing on pooled images, and would cut a squeeze-and-excitation block into runs to compile.
    if math.prod(value(fused.source).shape[2:]) == 1:
        return False
    tensors = [value(node) for node in (fused.source, fused.convolution.weight, fused.node)]
    if not all(0 < tensor.numel() < _MOST_ELEMENTS and tensor.dtype == tensors[0].dtype for tensor in tensors):
        return False
    return _depthwise_kernel_covers(fused) if fused.is_depthwise else _dense_kernel_covers(fused)


def _call(program: Program, fused: FusedConvolution, rank: int) -> Node:
    weight = fused.convolution.weight
    result = value(fused.node)
    order = relayout.DEPTHWISE if fused.is_depthwise else relayout.order_for(value(weight).shape[1])
    operands = (fused.source, weight, fused.axes, fused.parts(program))
    like = with_channels_last(result)
    if fused.is_depthwise:
        patches = tilings.ranked_patches(list(map(tuned, result.shape)), math.prod(fused.convolution.window))
        norm = {"norm": fused.norm} if fused.norm else {}
        call = program.call(DEPTHWISE, *operands, tuple(patches[rank % len(patches)]), like=like, **norm)
    else:
        tiles = tilings.ranked(_sizes(fused))
        call = program.call(DENSE, *operands, tuple(tiles[rank % len(tiles)]), like=like)
    call.meta[WEIGHT_ORDER] = order
    return program.permuted(call, channels_last_order(result)) if fused.norm else fused.epilogue.restored(program, call)


def _use_hopper(program: Program, knobs: Knobs) -> bool:
    if program.is_backward or program.saved_outputs:  # Inductor lays out both passes of a training step together
        return False
    changed = False
    for node in program.nodes:
        if (fused := fused_convolution(node)) and _is_covered(program, fused):
            with program.before(fused.last):
                call = _call(program, fused, int(str(knobs["tile"])))
            program.replace(fused.last, call)
            changed = True
    return changed


HOPPER_CONVOLUTION = Move(
    "hopper_convolution",
    "a 16-bit dense or depthwise convolution with batch norm, activation and residual, as one CUDA kernel",
    _use_hopper,
    runs_on=lambda target: target.is_hopper,
    knobs=lambda _: {"tile": _RANKS},  # a rank in each convolution's own list
    priors=lambda _: [{"tile": rank} for rank in _RANKS],
    phase=Phase.CONVOLUTION,
)
