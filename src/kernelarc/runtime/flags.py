"""Torch's global flags that can change a result. A search runs under its caller's, and its plans only under those."""

import functools
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from .torch_compat.core import bindings, count_function_modes, fp32_precision

DEFAULT_DEVICE = "the default device"


class _Flag(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]


def _switch(getter: str, setter: str) -> _Flag:
    return _Flag(getattr(bindings, getter), getattr(bindings, setter))


def _reduction(dtype: str) -> _Flag:
    """Its value is a pair: whether to round partial sums, and whether to split K."""
    name = f"cublas_allow_{dtype}_reduced_precision_reduction"
    return _Flag(getattr(bindings, f"_get_{name}"), lambda pair: getattr(bindings, f"_set_{name}")(*pair))


def _precision(backend: str, operation: str) -> _Flag:
    return _Flag(
        functools.partial(fp32_precision, backend, operation),
        functools.partial(bindings._set_fp32_precision_setter, backend, operation),
    )


def _default_device() -> str:
    if count_function_modes() and (kind := torch.get_default_device().type) != "cpu":
        return kind
    return str(bindings._get_default_device())  # that of the default tensor type


def _determinism() -> str:
    if not bindings._get_deterministic_algorithms():
        return "off"
    return "warn_only" if bindings._get_deterministic_algorithms_warn_only() else "on"


def _set_determinism(mode: str) -> None:
    torch.use_deterministic_algorithms(mode != "off", warn_only=mode == "warn_only")


_MATMUL = "cuda.matmul.fp32_precision"
_CPU_MATMUL = "mkldnn.matmul.fp32_precision"
_CONVOLUTION = "cudnn.conv.fp32_precision"
_PRECISIONS = {
    _MATMUL: _precision("cuda", "matmul"),
    _CONVOLUTION: _precision("cuda", "conv"),
    "cudnn.rnn.fp32_precision": _precision("cuda", "rnn"),
    _CPU_MATMUL: _precision("mkldnn", "matmul"),
    "mkldnn.conv.fp32_precision": _precision("mkldnn", "conv"),
    "mkldnn.rnn.fp32_precision": _precision("mkldnn", "rnn"),
}
_FLAGS = {
    "the default dtype": _Flag(
        lambda: str(torch.get_default_dtype()),
        lambda name: torch.set_default_dtype(getattr(torch, name.removeprefix("torch."))),
    ),
    # It belongs to a thread, so the reference sets it around each call.
    DEFAULT_DEVICE: _Flag(_default_device, lambda kind: None),
    "use_deterministic_algorithms": _Flag(_determinism, _set_determinism),
    "set_flush_denormal": _Flag(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    **_PRECISIONS,
    "cuda.matmul.allow_fp16_reduced_precision_reduction": _reduction("fp16"),
    "cuda.matmul.allow_bf16_reduced_precision_reduction": _reduction("bf16"),
    "cuda.matmul.allow_fp16_accumulation": _switch(
        "_get_cublas_allow_fp16_accumulation", "_set_cublas_allow_fp16_accumulation"
    ),
    "cudnn.enabled": _switch("_get_cudnn_enabled", "_set_cudnn_enabled"),
    "cudnn.benchmark": _switch("_get_cudnn_benchmark", "_set_cudnn_benchmark"),
    "cudnn.deterministic": _switch("_get_cudnn_deterministic", "_set_cudnn_deterministic"),
    "mkldnn.enabled": _switch("_get_mkldnn_enabled", "_set_mkldnn_enabled"),
    "mkldnn.deterministic": _switch("_get_mkldnn_deterministic", "_set_mkldnn_deterministic"),
    "cuda.flash_sdp_enabled": _switch("_get_flash_sdp_enabled", "_set_sdp_use_flash"),
    "cuda.mem_efficient_sdp_enabled": _switch("_get_mem_efficient_sdp_enabled", "_set_sdp_use_mem_efficient"),
    "cuda.cudnn_sdp_enabled": _switch("_get_cudnn_sdp_enabled", "_set_sdp_use_cudnn"),
    "cuda.math_sdp_enabled": _switch("_get_math_sdp_enabled", "_set_sdp_use_math"),
    "cuda.fp16_bf16_reduction_math_sdp_allowed": _switch(
        "_get_math_sdp_allow_fp16_bf16_reduction", "_set_math_sdp_allow_fp16_bf16_reduction"
    ),
    "mha.get_fastpath_enabled": _Flag(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
}
_READERS = [flag.read for flag in _FLAGS.values()]


def readings() -> tuple[Any, ...]:
    """Their raw values, quickly enough for every call."""
    return tuple(map(operator.call, _READERS))


def read_flags() -> dict[str, Any]:
    """Their values by name, as JSON holds them."""
    found = {name: flag.read() for name, flag in _FLAGS.items()}
    for name, value in found.items():
        if isinstance(value, tuple):
            found[name] = list(value)
        elif value == "none":  # a precision that nobody has set
            found[name] = "ieee"
    return found


def set_flags(flags: Mapping[str, Any]) -> None:
    """Sets, for the whole process, those that differ."""
    present = read_flags()
    changed = {name for name, value in flags.items() if present[name] != value}
    if changed & _PRECISIONS.keys():
        _set_legacy_precisions(present | dict(flags))
        changed |= _PRECISIONS.keys()
    for name in changed:
        _FLAGS[name].write(flags.get(name, present[name]))


def _set_legacy_precisions(flags: Mapping[str, Any]) -> None:
    """Torch keeps these beside `fp32_precision`. Its compiler reads them, which raises if the two disagree."""
    if flags[_CPU_MATMUL] == "bf16":
        torch.set_float32_matmul_precision("medium")
    else:
        torch.set_float32_matmul_precision("high" if flags[_MATMUL] == "tf32" else "highest")
    bindings._set_cudnn_allow_tf32(flags[_CONVOLUTION] == "tf32")


class FlagCheck:
    """Compares the present flags with those of a search, quickly enough for every call."""

    def __init__(self, searched: Mapping[str, Any]) -> None:
        self._searched = searched
        self._matching: tuple[Any, ...] = ()  # the readings when they last agreed

    def difference(self) -> str:
        now = readings()
        if now == self._matching:
            return ""
        present = read_flags()
        for name, value in self._searched.items():
            if present[name] != value:
                return f"{name} is {present[name]}, and was {value} in the search"
        self._matching = now
        return ""
