"""Builds the kernels for LoRA's layers side by side, while Inductor compiles. A first step would build each in turn."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from kernelarc.api.backend.training.lora_pattern import Adapted, GatedMlp
from kernelarc.api.backend.training.loss_pattern import tensor_of
from kernelarc.kernels.gemm import launch as gemm
from kernelarc.kernels.lora import launch
from kernelarc.kernels.lora.frozen import Sum, tilings_of

Build = tuple[Callable[..., Any], tuple[Any, ...]]


def for_linears(layers: Sequence[Adapted]) -> Iterator[Build]:
    yield from _for_inputs(layers)
    for layer in layers:
        yield from _for_result(layer)


def for_mlp(mlp: GatedMlp) -> Iterator[Build]:
    yield from _for_inputs(mlp.layers[:2])
    yield from _for_result(mlp.layers[2])
    for walk in (launch.hidden, launch.hidden_gradients):
        yield _walking(walk(mlp.activation), mlp.layers[2])


def start(builds: Sequence[Build]) -> None:
    """The first step finds them in a cache. It meets any error again, and reports it."""
    threads = ThreadPoolExecutor()
    threads.submit(launch.totals_kernel)
    for function, arguments in dict.fromkeys(builds):
        threads.submit(function, *arguments)
    threads.shutdown(wait=False)


def _for_inputs(layers: Sequence[Adapted]) -> Iterator[Build]:
    first = layers[0]
    for walk in (launch.down, launch.down_gradients):
        yield _walking(walk(len(layers)), first)
    depths = tuple(layer.weight.shape[0] for layer in layers)
    yield from _summing(Sum(depths, first.weight.shape[1], not first.weight.is_transposed, False, True), first)


def _for_result(layer: Adapted) -> Iterator[Build]:
    yield _walking(launch.UP_GRADIENTS, layer)
    outputs, inputs = layer.weight.shape
    depths = (inputs, launch.padded_rank(layer.settings.rank))
    yield from _summing(Sum(depths, outputs, layer.weight.is_transposed, layer.bias is not None, False), layer)


def _walking(walk: launch.Walk, layer: Adapted) -> Build:
    dtype = tensor_of(layer.down.source).dtype
    chunks = launch.padded_rank(layer.settings.rank) // launch.CHUNK
    dtype = dtype if dtype == torch.bfloat16 else torch.float32
    return launch.walking_kernel, (walk, dtype, chunks, layer.settings.rate > 0 and walk != launch.UP_GRADIENTS)


def _summing(total: Sum, layer: Adapted) -> Iterator[Build]:
    height = tensor_of(layer.x).numel() // tensor_of(layer.x).shape[-1]
    for tiling in tilings_of(total, height if isinstance(height, int) else None):
        yield gemm.kernel, (total.form, tiling)
