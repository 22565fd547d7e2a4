"""cuBLASLt's Expert API: `activation(a @ b + residual + bias)` in one launch, with a chosen algorithm."""

import ctypes
import functools
import threading
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch

from ..torch_compat.streams import current_raw_stream

WORKSPACE_BYTES = 32 << 20  # NVIDIA's recommendation for Hopper
DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_FP32 = 68
_COMPUTE_FP32_EMULATED = 78
_SCALE_FP32 = 0
_TRANSPOSE_A = 3
_TRANSPOSE_B = 4
_EPILOGUE = 7
_BIAS_POINTER = 8
_MAX_WORKSPACE = 1
_MIN_ALIGNMENTS = (5, 6, 7, 8)
_EPILOGUES = {(None, False): 1, (None, True): 4, ("relu", False): 2, ("relu", True): 6}
_EPILOGUES |= {("gelu_tanh", False): 32, ("gelu_tanh", True): 36}
_ONE = byref(c_float(1))
_ZERO = byref(c_float(0))


class Algorithm(NamedTuple):
    """The fields of `cublasLtMatmulAlgoConfigAttributes_t`, in its order."""

    id: int
    tile: int
    split_k: int
    reduction: int
    swizzle: int
    custom: int
    stages: int
    inner_shape: int
    cluster: int


_FIELD_TYPES: tuple[Any, ...] = (c_int32, c_uint32, c_int32, c_uint32, c_uint32, c_uint32, c_uint32, c_uint16, c_uint16)
OpaqueAlgorithm = c_uint64 * 8


class _HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algorithm", OpaqueAlgorithm),
        ("workspace_bytes", c_size_t),
        ("state", c_int32),
        ("waves", c_float),
        ("reserved", c_int32 * 4),
    )


class Product(NamedTuple):
    """One product as cuBLASLt needs to know it. A layout is (is it column-major, leading dimension)."""

    m: int
    n: int
    k: int
    dtype: torch.dtype
    a_layout: tuple[bool, int]
    b_layout: tuple[bool, int]
    bias: bool
    residual: bool
    activation: str | None
    alignment: int = 256
    may_emulate: bool = False  # FP32, by nine BF16 products


@functools.cache
def library() -> ctypes.CDLL:
    """The copy that torch has already loaded: the loader finds it by name."""
    lib = ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).split('.')[0]}")
    lib.cublasLtGetVersion.restype = c_size_t
    lib.cublasLtMatmul.argtypes = [*[c_void_p] * 14, c_size_t, c_void_p]
    return lib


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise RuntimeError(f"{name} failed with cuBLAS status {status}")


def _create(name: str, *arguments: Any) -> c_void_p:
    created = c_void_p()
    _call(name, byref(created), *arguments)
    return created


def _set(name: str, target: Any, attribute: int, value: Any) -> None:
    _call(name, target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


@functools.cache
def _handle(device: int) -> c_void_p:
    with torch.cuda.device(device):
        return _create("cublasLtCreate")


@functools.cache
def platform(device: int) -> str:
    """An algorithm means something on one GPU model and one library version only."""
    return f"{torch.cuda.get_device_name(device)}, cuBLASLt {library().cublasLtGetVersion()}"


def layout(matrix: torch.Tensor) -> tuple[bool, int] | None:
    rows, columns = matrix.shape
    row_stride, column_stride = matrix.stride()
    if column_stride == 1 and row_stride >= columns:
        return False, row_stride
    if row_stride == 1 and column_stride >= rows:
        return True, column_stride
    return None


class Descriptors:
    """cuBLASLt is column-major, so it is asked for the transpose: out' = b' @ a'."""

    def __init__(self, product: Product, device: int) -> None:
        self.product = product
        self.handle = _handle(device)
        compute = _COMPUTE_FP32_EMULATED if product.may_emulate else _COMPUTE_FP32
        self._types = (compute, _SCALE_FP32, *[DATA_TYPES[product.dtype]] * 4)
        self.operation = _create("cublasLtMatmulDescCreate", compute, _SCALE_FP32)
        self._describe(_TRANSPOSE_A, c_int32(product.b_layout[0]))
        self._describe(_TRANSPOSE_B, c_int32(product.a_layout[0]))
        self._describe(_EPILOGUE, c_uint32(_EPILOGUES[product.activation, product.bias]))
        if product.bias:
            self.point_at_bias(product.alignment)  # heuristics look only at the pointer's alignment
        self.b = self._matrix(product.n, product.k, *product.b_layout)
        self.a = self._matrix(product.k, product.m, *product.a_layout)
        self.out = self._matrix(product.n, product.m, False, product.n)

    def _describe(self, attribute: int, value: Any) -> None:
        _set("cublasLtMatmulDescSetAttribute", self.operation, attribute, value)

    def point_at_bias(self, address: int) -> None:
        self._describe(_BIAS_POINTER, c_void_p(address))

    def _matrix(self, rows: int, columns: int, transposed: bool, leading: int) -> c_void_p:
        rows, columns = (columns, rows) if transposed else (rows, columns)
        data_type = DATA_TYPES[self.product.dtype]
        return _create("cublasLtMatrixLayoutCreate", data_type, c_uint64(rows), c_uint64(columns), c_int64(leading))

    def heuristics(self, count: int) -> list[Any]:
        """The library's own suggestions, best first."""
        preference = _create("cublasLtMatmulPreferenceCreate")
        try:
            _set("cublasLtMatmulPreferenceSetAttribute", preference, _MAX_WORKSPACE, c_uint64(WORKSPACE_BYTES))
            for attribute in _MIN_ALIGNMENTS:
                _set("cublasLtMatmulPreferenceSetAttribute", preference, attribute, c_uint32(self.product.alignment))
            results = (_HeuristicResult * count)()
            found = c_int32()
            operands = (self.handle, self.operation, self.b, self.a, self.out, self.out)
            _call("cublasLtMatmulAlgoGetHeuristic", *operands, preference, count, results, byref(found))
        finally:
            _call("cublasLtMatmulPreferenceDestroy", preference)
        return [result.algorithm for result in results[: found.value]]

    def algorithm_ids(self) -> list[int]:
        ids = (c_int32 * 256)()
        found = c_int32()
        _call("cublasLtMatmulAlgoGetIds", self.handle, *self._types, len(ids), ids, byref(found))
        return list(ids[: found.value])

    def _initial(self, algorithm_id: int) -> Any:
        _call("cublasLtMatmulAlgoInit", self.handle, *self._types, algorithm_id, opaque := OpaqueAlgorithm())
        return opaque

    def capability(self, algorithm_id: int, attribute: int) -> list[int]:
        """One of `cublasLtMatmulAlgoCapAttributes_t`: a list, or a number as a list of one."""
        asked = ("cublasLtMatmulAlgoCapGetAttribute", self._initial(algorithm_id), attribute)
        size = c_size_t()
        _call(*asked, None, c_size_t(0), byref(size))
        values = (c_uint32 * (size.value // 4))()
        if values:
            _call(*asked, values, size, byref(c_size_t()))
        return list(values)

    def build(self, algorithm: Algorithm) -> Any:
        """The opaque form of an algorithm, or None if it cannot run this product."""
        try:
            opaque = self._initial(algorithm.id)
            for attribute in range(1, len(algorithm)):
                value = _FIELD_TYPES[attribute](algorithm[attribute])
                _set("cublasLtMatmulAlgoConfigSetAttribute", opaque, attribute, value)
            return opaque if self.workspace_bytes(opaque) <= WORKSPACE_BYTES else None
        except RuntimeError:
            return None

    def workspace_bytes(self, opaque: Any) -> int:
        operands = (self.handle, self.operation, self.b, self.a, self.out, self.out)
        result = _HeuristicResult()
        _call("cublasLtMatmulAlgoCheck", *operands, opaque, byref(result))
        return int(result.workspace_bytes)


def read_algorithm(opaque: Any) -> Algorithm:
    values = [field_type() for field_type in _FIELD_TYPES]
    for attribute, value in enumerate(values):
        size = c_size_t(ctypes.sizeof(value))
        _call("cublasLtMatmulAlgoConfigGetAttribute", opaque, attribute, byref(value), size, byref(c_size_t()))
    return Algorithm(*(value.value for value in values))


@functools.cache
def _prepare(
    fields: tuple[Any, ...], device: int, algorithm: Algorithm | None, tuned_on: str, thread: int
) -> tuple[Descriptors, Any, bool]:
    """Cached for each thread, because every call writes its bias pointer into the descriptor."""
    descriptors = Descriptors(product := Product(*fields), device)
    tuned = algorithm is not None and tuned_on == platform(device) and product.alignment >= 16
    opaque = descriptors.build(algorithm) if algorithm and tuned else None
    opaque = descriptors.heuristics(1)[0] if opaque is None else opaque
    return descriptors, opaque, descriptors.workspace_bytes(opaque) > 0


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    activation: str | None = None,
    algorithm: Algorithm | None = None,
    tuned_on: str = "",
    may_emulate: bool = False,
) -> torch.Tensor:
    """`a` is [..., K], `b` is [K, N]. Away from `tuned_on`, the library's first heuristic replaces `algorithm`."""
    k, n = b.shape
    device = a.get_device()
    out = a.new_empty((*a.shape[:-1], n))
    if a.is_contiguous() or (a_layout := layout(a := a.reshape(-1, k))) is None:
        a = a.contiguous()
        a_layout = (False, k)
    if (b_layout := layout(b)) is None:
        b = b.contiguous()
        b_layout = (False, n)
    addend = out if residual is None else residual.contiguous()
    bias = None if bias is None else bias.contiguous()
    a_at = a.data_ptr()
    b_at = b.data_ptr()
    addend_at = addend.data_ptr()
    addresses = a_at | b_at | addend_at | (0 if bias is None else bias.data_ptr()) | 256
    fields = (
        a.numel() // k,
        n,
        k,
        a.dtype,
        a_layout,
        b_layout,
        bias is not None,
        residual is not None,
        activation,
        addresses & -addresses,
        may_emulate,
    )
    described, opaque, needs_room = _prepare(fields, device, algorithm, tuned_on, threading.get_ident())
    if bias is not None:
        described.point_at_bias(bias.data_ptr())
    # From torch's allocator on every call, so that streams and captured graphs never share one.
    workspace = a.new_empty(WORKSPACE_BYTES, dtype=torch.uint8) if needs_room else None
    _call(
        "cublasLtMatmul",
        described.handle,
        described.operation,
        _ONE,
        b_at,
        described.b,
        a_at,
        described.a,
        _ZERO if residual is None else _ONE,
        addend_at,
        described.out,
        out.data_ptr(),
        described.out,
        opaque,
        None if workspace is None else workspace.data_ptr(),
        WORKSPACE_BYTES * needs_room,
        current_raw_stream(device),
    )
    return out
