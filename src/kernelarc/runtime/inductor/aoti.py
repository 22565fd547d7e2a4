"""Inductor's code as a library, built once by AOTInductor. Calling it needs neither Python nor torch's compiler."""

import contextlib
import functools
import glob
import hashlib
import inspect
import math
import os
import pickle
import platform
import re
import shutil
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from itertools import chain, combinations, product, starmap
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..built import BUILT
from ..dispatch.tree import maker, outline_of, reach, tensors_in
from ..imports.unpacking import cache_home
from ..torch_compat.core import is_alias_of, load_aoti_package, pytree
from .direct import Moving
from .jit import compiled, tensors_for_compiled_code
from .options import compiling_with

_FOLDER = "ahead"
_CODE = "code.pt2"
_FACTS = "facts.pickle"
_REMEMBERED = 1 << 14
_DIGEST = "sha256"
_NONE: Mapping[Any, Any] = {}
_ALIGNMENT = 16  # on a GPU, a library works on a copy of any other input
_INSTRUCTION_SETS = re.compile(r"\b(?:s?sse|avx|amx|fma|f16c|bmi|gfni|vaes|asimd|sve|sme|bf16|i8mm)\w*")
USED_ENTRIES: set[Path] = set()  # of the cache. An export carries them


class _Facts(NamedTuple):
    outline: Any  # of the result, with places among the inputs and then the library's outputs
    written: list[int]
    assumed: str | None  # of sizes and strides, as an expression. The library itself checks nothing


def has_tools(device: str) -> bool:
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    has_headers = device == "cpu" or Path(toolkit, "include/cuda.h").is_file() or shutil.which("nvcc")
    return bool(has_headers and shutil.which(os.environ.get("CXX", "g++")))


class _Flat(torch.nn.Module):
    """Takes the tensors of `inputs`, and returns the results that are new."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any], mutates: bool, outlines: list[Any]) -> None:
        super().__init__()
        places = {id(tensor): place for place, tensor in enumerate(tensors_in(inputs))}
        nested = maker(outline_of(inputs, places))

        def forward(tensors: list[Tensor]) -> list[Tensor]:
            result = function(*nested(tensors))
            known = set(map(id, tensors))
            made = list({id(tensor): tensor for tensor in tensors_in([result]) if id(tensor) not in known}.values())
            if mutates and any(starmap(is_alias_of, chain(product(made, tensors), combinations(made, 2)))):
                raise RuntimeError("a library would return a copy for a view, which must show later updates")
            outlines.append(outline_of(result, {id(tensor): at for at, tensor in enumerate([*tensors, *made])}))
            return made or [tensors[0].new_empty(0)]

        self.flat = forward

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return self.flat(tensors)


def _build(
    function: Callable[..., Any], inputs: Sequence[Any], moving: Moving, mutates: bool, options: Any, folder: Path
) -> None:
    from ..torch_compat.inductor import inductor

    # Distinct copies, since one tensor may come twice now, and compiling may run the code.
    inputs = pytree.tree_map_only(Tensor, functools.partial(_alias, copied=mutates), inputs)
    outlines = list[Any]()
    tensors = tensors_in(inputs)
    sizes = [dict.fromkeys(moving.get(at, ()), torch.export.Dim.AUTO) for at in range(len(tensors))]
    exported = torch.export.export(_Flat(function, inputs, mutates, outlines), (tensors,), dynamic_shapes=(sizes,))
    exported = exported.run_decompositions({}) if mutates else exported
    given = [node for node in exported.graph.nodes if node.name in exported.graph_signature.user_inputs]
    written = [
        at for at, node in enumerate(given) if node.name in exported.graph_signature.user_inputs_to_mutate.values()
    ]
    fakes = [node.meta["val"] for node in given]
    with compiling_with(options) as own:
        # Otherwise it may start as many threads as a machine has, with room for the sums of only as many as this one.
        own["cpp.threads"] = torch.get_num_threads()
        inductor.aoti_compile_and_package(exported, package_path=str(folder / _CODE), inductor_configs=own)
    assumed = fakes[0].fake_mode.shape_env.produce_guards_expression(fakes, ignore_static=False) if moving else None
    (folder / _FACTS).write_bytes(pickle.dumps((outlines[-1], written, assumed)))
    (folder / _DIGEST).write_bytes(_digest(folder))


def _digest(folder: Path) -> bytes:
    return hashlib.sha256((folder / _CODE).read_bytes() + (folder / _FACTS).read_bytes()).digest()


def _is_whole(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return _digest(folder) == (folder / _DIGEST).read_bytes()
    return False


def _found(pattern: str) -> Path | None:
    """Returns a library of that name from the cache or from a package, whose plans are on the path."""
    homes = [*(Path(place, BUILT) for place in sys.path), cache_home()]
    folders = (
        folder for home in homes for folder in sorted(glob.glob(f"{glob.escape(str(home))}/{_FOLDER}/{pattern}"))
    )
    return next(filter(_is_whole, map(Path, folders)), None)


def _built_into(folder: Path, build: Callable[[Path], None]) -> Path:
    """Gives where the library is, which is elsewhere if the cache cannot take it."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=folder.parent))
    except OSError:  # a read-only home
        partial = folder = Path(tempfile.mkdtemp())
    try:
        with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            build(partial)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    if not _is_whole(folder):  # or another process was quicker
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            partial.rename(folder)
    if not _is_whole(folder):
        return partial
    if partial != folder:
        shutil.rmtree(partial, ignore_errors=True)
    return folder


def _alias(tensor: Tensor, copied: bool) -> Tensor:
    """At the start of its storage. A library takes any address, but the compiler would assume this one's offset."""
    if not (copied or tensor.storage_offset()):
        return tensor.detach()
    reached = tensor.detach().as_strided([reach(tensor) // tensor.itemsize], [1])
    return reached.clone().as_strided(tensor.shape, tensor.stride())


def _form(tensor: Tensor, moving: Collection[int]) -> tuple[Any, ...]:
    fixed = [size for axis, size in enumerate(tensor.shape) if axis not in moving]
    return tensor.dtype, tensor.device.type, fixed, moving or tensor.is_contiguous() or tensor.stride()


def _flags() -> list[Any]:
    """Torch's global flags that decide what is traced and generated."""
    backends: Any = torch.backends
    cuda = backends.cuda
    rounded = (cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)
    return [
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        [operation.fp32_precision.replace("none", "ieee") for operation in rounded],
        [backends.cudnn.enabled, backends.mkldnn.enabled],
        [cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled()],
    ]


@functools.cache
def _host() -> list[Any]:
    """Returns what a library needs of a machine. It is built with all the instructions that its processor has."""
    processor = Path("/proc/cpuinfo")
    instructions = set(_INSTRUCTION_SETS.findall(processor.read_text() if processor.exists() else ""))
    return [platform.system(), platform.machine(), platform.libc_ver(), sorted(instructions)]


def _sources(function: Callable[..., Any]) -> list[str]:
    """Returns its source, and that of the functions beside it that it calls, such as a repeated layer's."""
    named = inspect.getclosurevars(function).globals.values()
    called = [one for one in named if inspect.isfunction(one) and one.__globals__ is function.__globals__]
    return [inspect.getsource(function), *map(inspect.getsource, called)]


def _key(function: Callable[..., Any], tensors: Sequence[Tensor], moving: Moving, settings: Any) -> str:
    device = tensors[0].device
    chip = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    forms = [_form(tensor, moving.get(at, ())) for at, tensor in enumerate(tensors)]
    described = [_sources(function), torch.__version__, _host(), chip, _flags(), forms, settings, __name__]
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]


class _Library:
    def __init__(self, folder: Path, device: int, moving: Moving) -> None:
        self._facts = _Facts(*pickle.loads((folder / _FACTS).read_bytes()))
        self._code = load_aoti_package(str(folder / _CODE), device)
        self._make = maker(self._facts.outline)
        self._lock = threading.Lock()
        self._moving = list(moving)
        self._assumed = compile(self._facts.assumed or "True", "<assumed sizes>", "eval")
        self._served: dict[Any, bool] = {}

    def serves(self, tensors: Sequence[Tensor]) -> bool:
        if any(tensors[at].is_cuda and tensors[at].data_ptr() % _ALIGNMENT for at in self._facts.written):
            return False
        key = tuple([(tensors[at].shape, tensors[at].stride()) for at in self._moving])
        if (found := self._served.get(key)) is None:
            if len(self._served) >= _REMEMBERED:
                self._served.clear()
            at_start = {f"t{at}": one.as_strided(one.shape, one.stride(), 0) for at, one in enumerate(tensors)}
            names = {"L": at_start, "math": math, "torch": torch}
            found = self._served[key] = bool(eval(self._assumed, names))
        return found

    def __call__(self, tensors: list[Tensor]) -> Any:
        with self._lock:
            made = self._code.run(tensors)
        if self._facts.written:
            torch.autograd.graph.increment_version([tensors[at] for at in self._facts.written])
        return self._make(tensors + made)


def compiled_ahead(
    moving: Moving = _NONE, *, mutates: bool = False, options: Mapping[str, Any] = _NONE
) -> Callable[..., Any]:
    """For a function of tensors that need no gradient, called at one signature but for the `moving` axes.

    Sizes that the library was not built for run eagerly. On a GPU without the tools, Inductor compiles as usual.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if os.environ.get("TORCH_COMPILE_DISABLE") == "1":  # torch's own switch, without importing its compiler
            return function
        libraries = dict[Hashable, _Library | None]()  # by device and strides, which differ between its callers
        lock = threading.Lock()

        def find(inputs: Sequence[Any], tensors: Sequence[Tensor]) -> _Library | None:
            device = tensors[0].device.type
            key = _key(function, tensors, moving, [moving, mutates, options])
            name = f"{key}-{torch.get_num_threads()}" if device == "cpu" else key
            folder = _found(name)
            if not folder and has_tools(device):
                build = functools.partial(_build, function, inputs, moving, mutates, options)
                folder = _built_into(cache_home() / _FOLDER / name, build)
            folder = folder or _found(f"{key}-*")  # for another number of threads
            if not folder:
                if device == "cuda":  # Triton needs neither g++ nor the toolkit
                    return None
                raise RuntimeError("there is no C++ compiler: install g++, or name another in CXX")
            USED_ENTRIES.add(folder)
            return _Library(folder, tensors[0].get_device(), moving)

        @functools.cache
        def stand_in() -> Callable[..., Any]:
            return compiled(direct=True, moving=moving or None, options=options)(function)

        @functools.wraps(function)
        def call(*inputs: Any) -> Any:
            if not (tensors := tensors_for_compiled_code(inputs, mutates)):
                return function(*inputs)
            strides = [tensor.stride() for at, tensor in enumerate(tensors) if at not in moving]
            layout = (tensors[0].get_device(), tensors[0].is_cpu and torch.get_num_threads(), *strides)
            if layout not in libraries:
                with lock:
                    if layout not in libraries:
                        libraries[layout] = find(inputs, tensors)
            if not (library := libraries[layout]):
                return stand_in()(*inputs)
            return library(tensors) if not (moving or mutates) or library.serves(tensors) else function(*inputs)

        return call

    return decorate
