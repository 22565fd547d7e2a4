"""FP32 convolutions, each with its epilogue and pooling as one CUDA kernel that reads and writes either layout."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import torch
from torch.fx import Node

from kernelarc.compiler.ir import Kernel, argument, aten, has_fixed_sizes, memory_order, operation, sole_user, value
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.passes.convolution_chains import WEIGHT_ORDER
from kernelarc.compiler.passes.convolution_forms import as_direct
from kernelarc.compiler.patterns.convolutions import Convolution, as_convolution, rewrite_convolutions
from kernelarc.compiler.patterns.fused_convolutions import FusedConvolution, channels_last_order, fused_convolution
from kernelarc.compiler.program import Program, in_order
from kernelarc.compiler.schedule.segments import AS_IT_IS
from kernelarc.compiler.symbolic import at_first_sizes, tuned
from kernelarc.kernels.convolution import relayout
from kernelarc.kernels.convolution.fp32 import launch, tilings
from kernelarc.ops.convolutions import FP32_CONVOLUTION
from kernelarc.problem.recipe import Knobs

HALO = Kernel("kernels.convolution.fp32.launch", "halo_convolution", FP32_CONVOLUTION)
DIRECT = Kernel("kernels.convolution.fp32.launch", "direct_convolution", FP32_CONVOLUTION)
_RANKS = range(6)
_POOLINGS = ("max_pool2d", "avg_pool2d")
_DENSE_READERS = ("contiguous", "reshape", "layer_norm", "linear", "matmul")  # they want their rows dense
_MOST_ELEMENTS = 1 << 30  # the kernels count threads, and the elements of a sample, in 32 bits
_MOST_STRIDE = 8  # the copy engine's limit
_FEWEST_INPUTS = 16  # for tensor cores
_MOST_DIRECT_TERMS = 64


def _pooling_after(fused: FusedConvolution) -> Node | None:
    """Returns the call that pools each 2 x 2 results, if nothing else reads them."""
    pool = sole_user(fused.last)
    if not pool or operation(pool) not in _POOLINGS or fused.epilogue.axes[fused.last].is_permuted:
        return None
    window = argument(pool, "kernel_size")
    settings = window, argument(pool, "stride") or window, argument(pool, "padding"), argument(pool, "dilation") or 1
    found = [set(setting) if isinstance(setting, list | tuple) else {setting} for setting in settings]
    is_plain = found == [{2}, {2}, {0}, {1}] and not (argument(pool, "ceil_mode") or argument(pool, "divisor_override"))
    is_image = value(fused.last).shape == value(fused.node).shape and len(fused.axes) == 2
    return pool if is_plain and is_image else None


def _is_read_by_rows(node: Node) -> bool:
    return any(operation(user) in _DENSE_READERS for user in node.users)


def _wants_channels_last(user: Node, result: Node) -> bool:
    if operation(user) == "permute":
        return list(argument(user, "dims")) == channels_last_order(value(result)) and _is_read_by_rows(user)
    found = as_convolution(user)
    return bool(found and found.input is result)


def _has_channels_last(fused: FusedConvolution, last: Node) -> bool:
    """The result has the reference's memory order, unless the next call would change that."""
    if fused.convolution.groups > 1:  # each thread stores the channels that it has loaded
        return value(fused.source).stride(1) == 1
    result = value(last)
    channels = fused.epilogue.axes[fused.last].columns
    if result.movedim(channels, -1).is_contiguous():
        return True
    if channels != 1:
        return channels == result.ndim - 1 and _is_read_by_rows(last)
    return any(_wants_channels_last(user, last) for user in last.users)


def _form(fused: FusedConvolution, has_channels_last: bool, pools: bool) -> launch.Form:
    source = at_first_sizes(fused.source)
    weight = at_first_sizes(fused.convolution.weight)
    out = launch.new_output(source, weight, fused.axes, has_channels_last, pools)
    return launch.form_of(source, weight, fused.axes, None, out, pools)


def _is_covered(program: Program, fused: FusedConvolution) -> bool:
    if len(fused.axes) > 2 or not fused.has_known_sizes(program) or math.prod(value(fused.source).shape[2:]) == 1:
        return False
    tensors = [value(node) for node in (fused.source, fused.convolution.weight, fused.node)]
    return all(0 < tensor.numel() < _MOST_ELEMENTS and tensor.dtype == torch.float32 for tensor in tensors)


def _has_epilogue(fused: FusedConvolution) -> bool:
    return bool(fused.epilogue.steps or fused.convolution.bias)


def _suits_tensor_cores(inputs: int, groups: int) -> bool:
    return groups == 1 and inputs >= _FEWEST_INPUTS and inputs % 4 == 0 and launch.allows_tf32()


def _tiles(form: launch.Form, samples: int, has_epilogue: bool) -> list[tilings.Tile]:
    """There are none where cuDNN is quicker, as for a few long sums, which it divides among its blocks."""
    sizes = form.sizes
    is_readable = sizes.x.stride <= _MOST_STRIDE and sizes.taps <= relayout.MOST_TAPS
    if not (is_readable and _suits_tensor_cores(sizes.inputs, sizes.groups)):
        return []
    library = tilings.library_cycles(sizes, form.layouts, samples, has_epilogue)
    tiles = tilings.ranked(sizes, form.layouts, samples)
    return [tile for tile in tiles if tile.cycles(sizes, form.layouts, samples) < library]


def _has_short_sums(found: Convolution) -> bool:
    _, inputs, *window = value(found.weight).shape
    return inputs < _FEWEST_INPUTS and inputs * math.prod(window) <= _MOST_DIRECT_TERMS


def _columns(fused: FusedConvolution, samples: int, has_channels_last: bool) -> list[tilings.Column]:
    """There are none for a bare matrix product, at which cuDNN is quicker."""
    sizes = _form(fused, has_channels_last, pools=False).for_columns().sizes
    is_taken = _has_short_sums(fused.convolution) and (sizes.taps > 1 or _has_epilogue(fused))
    return tilings.ranked_columns(sizes, samples, has_channels_last) if is_taken else []


def _fuse(program: Program, fused: FusedConvolution, rank: int, is_phases: bool) -> bool:
    samples = tuned(value(fused.node).shape[0])
    pool = _pooling_after(fused)
    has_channels_last = _has_channels_last(fused, pool or fused.last)
    tiles = _tiles(_form(fused, has_channels_last, bool(pool)), samples, bool(pool) or _has_epilogue(fused))
    if not tiles:
        pool = None
        has_channels_last = _has_channels_last(fused, fused.last)
    choices = tiles or _columns(fused, samples, has_channels_last)
    if not choices:
        return False
    choice = choices[rank % len(choices)]
    last = pool or fused.last
    weight = fused.convolution.weight
    like = launch.new_output(value(fused.source), value(weight), fused.axes, has_channels_last, bool(pool))
    options = {"pooling": operation(pool)} if pool else {}
    with program.before(last):
        operands = (fused.source, weight, fused.axes, fused.parts(program), tuple(choice), has_channels_last)
        call = program.call(HALO if tiles else DIRECT, *operands, like=like, **options)
        call.meta[WEIGHT_ORDER] = relayout.DENSE if tiles else relayout.DEPTHWISE
        result = call if pool else fused.epilogue.restored(program, call)
    # A row kernel may follow it, if the result has the memory order of the reference's.
    call.meta[AS_IT_IS] = not is_phases and memory_order(value(result)) == memory_order(value(last))
    program.replace(last, result)
    return True


def _as_phases(program: Program, found: Convolution, shape: list[int]) -> Node | None:
    """A transposed convolution whose window is a multiple of its stride is a direct one, with no taps to fill.

    That pays for lines. On images, cuDNN is as quick or quicker.
    """
    source = value(found.input)
    if not (found.is_transposed and found.is_dense and source.dtype == torch.float32 and has_fixed_sizes(found.input)):
        return None
    is_whole = all(taps % stride == 0 for taps, stride in zip(found.window, found.stride, strict=True))
    if not (is_whole and source.ndim == 3 and _suits_tensor_cores(source.shape[1], found.groups)):
        return None
    turned = in_order(program, found.input, channels_last_order(source))
    return as_direct(program, dataclasses.replace(found, input=turned), shape, phases_first=False, mends=False)


def _take_causal_slice(program: Program, fused: FusedConvolution) -> None:
    """Padding both ends of a line and cutting off the last outputs is less padding, which an epilogue can follow."""
    found = fused.convolution
    cut = sole_user(fused.node)
    if not (cut and cut.target is aten.slice.Tensor and found.stride == [1] and has_fixed_sizes(cut)):
        return
    [padding] = found.padding
    dropped = value(fused.node).shape[2] - value(cut).shape[2]
    is_start = argument(cut, "start") in (None, 0) and argument(cut, "step") == 1 and value(cut).numel() > 0
    if is_start and 0 < dropped <= padding and _has_short_sums(found):
        with program.before(cut):
            padded = program.call(aten.constant_pad_nd.default, found.input, [padding, padding - dropped])
            result = dataclasses.replace(found, input=padded, padding=[0]).call(program)
        program.replace(cut, result)


def _covered(program: Program) -> Iterator[FusedConvolution]:
    for node in program.nodes:
        if (fused := fused_convolution(node, itemsize=4)) and _is_covered(program, fused):
            yield fused


def _use_kernels(program: Program, knobs: Knobs) -> bool:
    if program.is_backward or program.saved_outputs:  # Inductor lays out both passes of a training step together
        return False
    for fused in _covered(program):
        _take_causal_slice(program, fused)
    written = set(program.nodes)
    changed = rewrite_convolutions(program, functools.partial(_as_phases, program))
    for fused in _covered(program):
        changed |= _fuse(program, fused, int(str(knobs["tile"])), is_phases=fused.node not in written)
    return changed


FP32_CONVOLUTIONS = Move(
    "fp32_convolution",
    "an FP32 convolution with batch norm, activation, residual and pooling, as one CUDA kernel",
    _use_kernels,
    runs_on=lambda target: target.is_hopper,
    knobs=lambda _: {"tile": _RANKS},  # a rank in each convolution's own list
    priors=lambda _: [{"tile": rank} for rank in _RANKS],
    phase=Phase.CONVOLUTION,
)
