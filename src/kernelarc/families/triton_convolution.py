"""A convolution, and the pointwise calls after it, as one Triton kernel."""

import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from kernelarc.compiler.codegen import epilogue as triton_epilogue
from kernelarc.compiler.ir import Kernel, has_fixed_sizes, value
from kernelarc.compiler.move import KnobValues, Move, Phase
from kernelarc.compiler.patterns.convolutions import Convolution, as_convolution, find_convolutions
from kernelarc.compiler.patterns.epilogues import longest_epilogue
from kernelarc.compiler.patterns.products import DTYPES
from kernelarc.compiler.program import Program
from kernelarc.kernels.convolution.geometry import MOST_TAPS, Config, axes_of, tiles_of
from kernelarc.ops.convolutions import CONVOLUTION_WITH_EPILOGUE
from kernelarc.problem.recipe import Knobs

_CONVOLVE = Kernel("kernels.convolution.implicit", "convolve", CONVOLUTION_WITH_EPILOGUE)
_BLOCKS = {"block_m": [64, 128, 256], "block_n": [32, 64, 128, 256], "block_k": [16, 32], "stages": [1, 2, 3, 4]}
_BLOCKS |= {"warps": [4, 8]}
_USUAL = ((128, 128, 16, 4, 4), (128, 128, 32, 1, 8), (64, 128, 32, 3, 4), (128, 256, 32, 3, 8))
_FEW_CHANNELS = 8
_WIDEST = "most_channels"  # of the input; the libraries keep the convolutions that have more
_MAX_ACCUMULATORS = 128
_MAX_PHASES = 16
_MAX_OFFSET = 1 << 30
_MAX_TILES = 65535


def _covers(program: Program, found: Convolution, result: torch.Tensor, config: Config) -> bool:
    source = value(found.input)
    if found.groups != 1 or (found.is_transposed and not found.is_dense) or source.dtype not in DTYPES:
        return False
    form = found.stride, found.padding, found.dilation, found.is_transposed
    axes = axes_of(source.shape[2:], result.shape[2:], found.window, *form)
    tiles = tiles_of(axes, source.shape[1], result.shape[1], config)
    pixels = len(result) * math.prod(axis.pixels for axis in axes)
    weights = tiles.steps * config.block_k * tiles.width
    offsets = pixels, weights * tiles.across, source.numel() // len(source), result.numel() // len(result)
    parts = 1 + (config.rounding == "none")
    staged = (config.stages + 1) * config.block_k * source.itemsize * (config.block_m + parts * tiles.width)
    return (
        sum(axis.taps for axis in axes) <= MOST_TAPS
        and tiles.inner <= _MAX_PHASES
        and tiles.across <= _MAX_TILES
        and max(offsets) < _MAX_OFFSET
        and config.block_m * tiles.width <= _MAX_ACCUMULATORS * 32 * config.warps
        and staged < program.target.shared_memory
    )


def _fuse(program: Program, node: Node, found: Convolution, config: Config) -> None:
    epilogue = longest_epilogue(found.as_product(node), triton_epilogue.takes)
    assert epilogue
    shape = tuple(value(node).shape)
    dtype = value(epilogue.last).dtype
    form = (tuple(found.stride), tuple(found.padding), tuple(found.dilation), found.is_transposed)
    with program.before(epilogue.last):
        call = program.call(
            _CONVOLVE,
            found.input,
            found.weight,
            form,
            shape,
            triton_epilogue.extras(program, epilogue),
            triton_epilogue.carried(program, epilogue),
            dtype,
            config,
            like=torch.empty(shape, dtype=dtype, device="meta"),
        )
        result = epilogue.restored(program, call)
    program.replace(epilogue.last, result)


def _use_triton(program: Program, knobs: Knobs) -> bool:
    config = Config(**{name: on for name, on in knobs.items() if name != _WIDEST})  # type: ignore[arg-type]
    changed = False
    for node in filter(has_fixed_sizes, filter(as_convolution, program.nodes)):
        found = as_convolution(node)
        assert found
        is_narrow = value(found.input).shape[1] <= int(str(knobs[_WIDEST]))
        if is_narrow and value(node).numel() and _covers(program, found, value(node), config):
            _fuse(program, node, found, config)
            changed = True
    program.prune()
    return changed


def _knobs(programs: Sequence[Program]) -> KnobValues:
    """A tight tolerance passes only the rounding of cuDNN's own kernel, which on few channels has none."""
    sources = [value(found.input) for program in programs for found in find_convolutions(program)]
    channels = [source.shape[1] for source in sources if source.itemsize == 4]
    roundings = ["none", "even", "away"] if max(channels, default=0) <= _FEW_CHANNELS else ["even", "away", "none"]
    return _BLOCKS | {"rounding": roundings if channels else roundings[:1], _WIDEST: [128, 16, 1024]}


def _priors(programs: Sequence[Program]) -> list[Knobs]:
    first, *others = _knobs(programs)["rounding"]
    usual: list[Knobs] = [dict(zip(_BLOCKS, tile, strict=True)) | {"rounding": first, _WIDEST: 128} for tile in _USUAL]
    return [usual[0], *(usual[0] | {"rounding": other} for other in others), *usual[1:]]


TRITON_CONVOLUTION = Move(
    "triton_convolution",
    "a dense convolution with its pointwise epilogue as one Triton kernel, which transposes nothing",
    _use_triton,
    runs_on=lambda target: target.capability >= 80,
    knobs=_knobs,
    priors=_priors,
    phase=Phase.CONVOLUTION,
)
