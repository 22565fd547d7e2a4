"""CUDA C++ kernels, compiled by NVRTC and launched on torch's current stream.

A candidate that imports `kernelarc_cuda` carries a copy of this file under that name.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver, nvrtc

Dimensions = int | tuple[int, ...]
_LOCAL_INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)
_INTEGERS = {1: ctypes.c_int8, 2: ctypes.c_int16, 4: ctypes.c_int32, 8: ctypes.c_int64}
_FLOATS = {4: ctypes.c_float, 8: ctypes.c_double}
_Attribute = driver.CUfunction_attribute
USED_ENTRIES: set[Path] = set()  # of the cache. An export carries them


class CompilationError(Exception):
    pass


class Build(NamedTuple):
    symbol: bytes
    resources: str  # registers, spills and shared memory, as ptxas tells them
    binary: bytes


class Source(NamedTuple):
    """Generated text, which is compiled as if it were the file at `path`."""

    path: Path
    text: str


def _checked(reply: tuple[Any, ...]) -> Any:
    if reply[0]:
        raise RuntimeError(f"CUDA answered {reply[0].name}")
    return reply[-1]


def architecture() -> str:
    """Of the current GPU, with its own instructions. With no GPU, Hopper: a kernel can then still be compiled."""
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


def version() -> tuple[int, int]:
    """Of the NVRTC that `cuda.bindings` loads, which has the same major version."""
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


@functools.cache
def _header_folders() -> list[str]:
    """The wheels' headers come first, since they match the wheels' NVRTC. Those of CUDA 12 have a folder each."""
    major = version()[0]
    parts = ["cuda_runtime", "cuda_nvcc", "cuda_cccl"] if major == 12 else [f"cu{major}"]
    wheels = importlib.util.find_spec("nvidia")
    roots = [Path(place, part) for place in (wheels and wheels.submodule_search_locations) or () for part in parts]
    roots.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")))
    return [str(root / "include") for root in roots if (root / "include").is_dir()]


def _with_includes(path: Path, found: dict[Path, str], text: str = "") -> dict[Path, str]:
    found[path] = text or path.read_text(encoding="utf-8")
    for name in _LOCAL_INCLUDE.findall(found[path]):
        if (header := (path.parent / name).resolve()).is_file() and header not in found:
            _with_includes(header, found)
    return found


def _compile(path: Path, text: str, name: str, options: list[str]) -> bytes:
    """The kernel's mangled name, its resources and the binary, with newlines between."""
    program = _checked(nvrtc.nvrtcCreateProgram(text.encode(), path.name.encode(), 0, [], []))
    try:
        _checked(nvrtc.nvrtcAddNameExpression(program, name.encode()))
        flags = [flag.encode() for flag in (*options, *(f"-I{place}" for place in (path.parent, *_header_folders())))]
        if version() >= (12, 9):  # it has a cache of its own, where a hit comes without the report of ptxas
            flags.append(b"--no-cache")
        [failed] = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        nvrtc.nvrtcGetProgramLog(program, log := b" " * (_checked(nvrtc.nvrtcGetProgramLogSize(program)) + 1))
        if failed:
            findings = log.decode(errors="replace").strip("\0\n ").split("\n\n")
            raise CompilationError("\n".join(sorted(findings, key=lambda finding: "error" not in finding)))
        _checked(nvrtc.nvrtcGetCUBIN(program, binary := b" " * _checked(nvrtc.nvrtcGetCUBINSize(program))))
        symbol = _checked(nvrtc.nvrtcGetLoweredName(program, name.encode()))
        told = re.search(re.escape(symbol) + rb"\n.*?(\d+ bytes stack.*)\n.*Used (.*)", log)
        return b"\n".join([symbol, b"%s, %s" % (told[2], told[1]) if told else b"", binary])
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read_cached(path: Path) -> bytes:
    """Empty if it is missing or damaged. An entry begins with the SHA-256 of the rest."""
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[32:]).digest() == entry[:32]:
            return entry[32:]
    return b""


def build(path: Path, name: str, options: list[str], text: str = "") -> Build:
    """Cached by compiler, options and every source. A package has entries beside its plans, which are on the path."""
    sources = _with_includes(path, {}, text)
    key = repr([version(), name, options, *sources.values()])
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernelarc")
    folder = Path(os.environ.get("KERNELARC_CACHE") or usual, "nvrtc")
    cached = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.entry"
    carried = (Path(place, "built_kernels", "nvrtc", cached.name) for place in sys.path)
    entry = next(filter(_read_cached, carried), cached)
    USED_ENTRIES.add(entry)
    if not (built := _read_cached(entry)):
        built = _compile(path, sources[path], name, options)
        with contextlib.suppress(OSError):  # a read-only home only costs time
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as partial:
                partial.write(hashlib.sha256(built).digest() + built)
            os.replace(partial.name, cached)
    symbol, resources, binary = built.split(b"\n", 2)
    return Build(symbol, resources.decode(), binary)


def _argument(value: Any, size: int) -> Any:
    if isinstance(value, torch.Tensor) or value is None:
        if value is not None and not value.is_cuda:
            raise TypeError(f"a tensor on {value.device}")
        packed: Any = ctypes.c_void_p(None if value is None else value.data_ptr())
    elif isinstance(value, bytes):
        packed = ctypes.create_string_buffer(value, len(value))
    elif isinstance(value, float) and size in _FLOATS:
        packed = _FLOATS[size](value)
    elif isinstance(value, int) and size in _INTEGERS and -(1 << 8 * size - 1) <= value < 1 << 8 * size:
        packed = _INTEGERS[size](value)
    else:
        packed = None
    if packed is None or ctypes.sizeof(packed) != size:
        raise TypeError(f"a {type(value).__name__} that does not fit its {size} bytes")
    return packed


def _three(dimensions: Dimensions) -> tuple[int, ...]:
    return (dimensions, 1, 1) if isinstance(dimensions, int) else (*dimensions, 1, 1)[:3]


def _configuration(grid: Dimensions, block: Dimensions, cluster: Dimensions, shared: int, early: bool = False) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = _three(grid)
    config.blockDimX, config.blockDimY, config.blockDimZ = _three(block)
    config.sharedMemBytes = shared
    attributes = []
    if cluster != 1:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        dimensions = attribute.value.clusterDim
        dimensions.x, dimensions.y, dimensions.z = _three(cluster)
        attributes.append(attribute)
    if early:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    config.attrs = attributes
    config.numAttrs = len(attributes)
    return config


class Kernel:
    """One `__global__` function, such as "scan" or "scan<float, 128>". Keyword arguments become macros.

    A relative `path` starts at the folder of this file. The kernel is compiled at once, and loaded on first use.
    """

    def __init__(self, path: str | Path | Source, name: str, /, *options: str, **macros: int | float | str) -> None:
        path, self._text = path if isinstance(path, Source) else (path, "")
        self._path = (Path(__file__).parent / path).resolve()
        self._name = name
        defined = [f"-D{macro}={int(value) if isinstance(value, bool) else value}" for macro, value in macros.items()]
        self._options = ["-std=c++20", "-lineinfo", "--ptxas-options=-v", *options, *defined]
        self._builds: dict[str, Build] = {}
        self._loaded: dict[int, tuple[Any, list[int]]] = {}  # by device: the function, and its parameters' sizes
        self.resources = self.build(architecture()).resources

    def build(self, target: str) -> Build:
        if target not in self._builds:
            self._builds[target] = build(self._path, self._name, [f"-arch={target}", *self._options], self._text)
        return self._builds[target]

    def _load(self, device: int) -> tuple[Any, list[int]]:
        symbol, _, binary = self.build(architecture())
        function = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(binary)), symbol))
        static = _checked(driver.cuFuncGetAttribute(_Attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        card: Any = torch.cuda.get_device_properties(device)
        room = card.shared_memory_per_block_optin - static
        _checked(driver.cuFuncSetAttribute(function, _Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, room))
        if card.major >= 9:
            driver.cuFuncSetAttribute(function, _Attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        sizes: list[int] = []
        while not (parameter := driver.cuFuncGetParamInfo(function, len(sizes)))[0]:
            sizes.append(parameter[2])
        self._loaded[device] = function, sizes
        return function, sizes

    def _function(self, device: int) -> tuple[Any, list[int]]:
        if not int(_checked(driver.cuCtxGetCurrent())):  # a new thread
            _checked(driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(device))))
        return self._loaded.get(device) or self._load(device)

    def resident_clusters(self, block: Dimensions, cluster: Dimensions, shared: int = 0) -> int:
        """How many clusters the current GPU holds at once."""
        function, _ = self._function(device := torch.cuda.current_device())
        if cluster == 1:
            threads = math.prod(_three(block))
            each = _checked(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared))
            return int(each * torch.cuda.get_device_properties(device).multi_processor_count)
        config = _configuration(cluster, block, cluster, shared)
        return int(_checked(driver.cuOccupancyMaxActiveClusters(function, config)))

    def __call__(
        self,
        grid: Dimensions,
        block: Dimensions,
        *arguments: Any,
        shared: int = 0,
        cluster: Dimensions = 1,
        early: bool = False,
    ) -> None:
        """A tensor is passed as its address, and `bytes` as a struct. Give a `float` parameter a float, not an int.

        With `early`, it may start before the previous kernel has ended, and must itself run `griddepcontrol.wait`.
        """
        function, sizes = self._function(device := torch.cuda.current_device())
        if len(arguments) != len(sizes):
            raise TypeError(f"{self._name} takes {len(sizes)} arguments, and was given {len(arguments)}")
        packed: list[Any] = []
        try:
            for value, size in zip(arguments, sizes, strict=True):
                packed.append(_argument(value, size))
        except TypeError as error:
            raise TypeError(f"argument {len(packed) + 1} of {self._name} is {error}") from None
        if 0 in (blocks := _three(grid)):
            return
        queue = torch._C._cuda_getCurrentRawStream(device)
        addresses = (ctypes.c_void_p * len(packed))(*map(ctypes.addressof, packed))
        if cluster == 1 and not early:  # building a configuration takes as long as the launch
            [status] = driver.cuLaunchKernel(
                function, *blocks, *_three(block), shared, queue, ctypes.addressof(addresses), 0
            )
        else:
            config = _configuration(grid, block, cluster, shared, early)
            config.hStream = queue
            [status] = driver.cuLaunchKernelEx(config, function, ctypes.addressof(addresses), 0)
        if status:
            launch = f"grid {grid}, block {block}, cluster {cluster} and {shared} bytes of shared memory"
            raise RuntimeError(f"{self._name} cannot be launched with {launch}: {status.name}")

    def launch_struct(self, device: int, blocks: int, threads: int, shared: int, struct: bytes) -> None:
        """A call for less of the host's time, where the one parameter is a struct and `device` is the current one."""
        function, sizes = self._loaded.get(device, (None, None))
        if sizes == [len(struct)]:
            queue = torch._C._cuda_getCurrentRawStream(device)
            address = ctypes.c_char_p(struct)
            if not driver.cuLaunchKernel(
                function, blocks, 1, 1, threads, 1, 1, shared, queue, ctypes.addressof(address), 0
            )[0]:
                return
        self(blocks, threads, struct, shared=shared)  # loads it, sets a new thread up, or says what is wrong

    def early_launcher(self, blocks: int, threads: int, shared: int, struct: Any) -> Callable[[], None]:
        """Returns an `early` call on the current device, for one thread, with what the ctypes `struct` then holds."""
        device = torch.cuda.current_device()
        function, sizes = self._function(device)
        if sizes != [len(struct)]:
            raise TypeError(f"{self._name} takes arguments of {sizes} bytes, and was given {len(struct)}")
        config = _configuration(blocks, threads, 1, shared, early=True)
        address = ctypes.c_void_p(ctypes.addressof(struct))

        def launch() -> None:
            config.hStream = torch._C._cuda_getCurrentRawStream(device)
            if driver.cuLaunchKernelEx(config, function, ctypes.addressof(address), 0)[0]:
                self(blocks, threads, struct.raw, shared=shared, early=True)  # sets a new thread up, or says why not

        return launch
