"""The files of `runtime/` and `kernels/` that generated candidates carry with them."""

import re
from pathlib import Path

from kernelarc.problem.candidate import content_hash

_ROOT = Path(__file__).parents[2]
_ALONE = (
    "runtime.cuda.cublaslt",
    "runtime.dispatch.differentiable",
    "runtime.dispatch.gate",
    "runtime.imports.isolated",
    "runtime.cuda.streams",
    "runtime.dispatch.substitute",
    "kernels.attention.blocked",
    "kernels.attention.fused",
    "kernels.attention.masked",
    "kernels.convolution.cudnn",
    "kernels.convolution.phases",
    "kernels.convolution.redo",
    "kernels.gemm.triton_gemm",
)
_QR = [path for path in sorted(_ROOT.glob("kernels/qr/*.*")) if path.stem not in ("__init__", "gradient")]
_FILES = {module: [_ROOT / f"{module.replace('.', '/')}.py"] for module in _ALONE}
_FILES["kernels.qr.householder"] = [*_QR, _ROOT / "runtime/cuda/nvrtc.py"]
_HOPPER = ("hopper.py", "launch.py", "ranking.py", "tilings.py", "*.cu", "*.cuh")
_FILES["kernels.gemm.hopper"] = [path for name in _HOPPER for path in sorted(_ROOT.glob(f"kernels/gemm/{name}"))]
_CUDA = [_ROOT / f"kernels/cuda/{name}" for name in ("hopper.py", "ptx.cuh")] + [_ROOT / "runtime/cuda/nvrtc.py"]
_FILES["kernels.gemm.hopper"] += _CUDA
for _family in ("paged", "nvfp4"):
    _own = sorted(_ROOT.glob(f"kernels/attention/{_family}*.*"))
    _FILES[f"kernels.attention.{_family}"] = [*_own, *_CUDA, _ROOT / "kernels/cuda/from_registers.cuh"]
_FILES["kernels.gemm.split"] = [_ROOT / "kernels/gemm/split.py", *_FILES["kernels.gemm.triton_gemm"]]
_CONVOLUTION = [_ROOT / f"kernels/convolution/{name}.py" for name in ("implicit", "geometry", "redo")]
_FILES["kernels.convolution.implicit"] = [*_CONVOLUTION, *_FILES["kernels.gemm.triton_gemm"]]
_FILES["kernels.moe.backward"] = [_ROOT / f"kernels/moe/{name}.py" for name in ("backward", "grouped", "routing")]
_FILES["runtime.cuda.cuda_graph"] = [
    _ROOT / "runtime/cuda/cuda_graph.py",
    _ROOT / "runtime/cuda/relocation.py",
    _ROOT / "runtime/dispatch/tree.py",
    _ROOT / "runtime/cuda/streams.py",
]
_FILES["runtime.inductor.options"] = [
    _ROOT / "runtime/inductor/options.py",
    _ROOT / "runtime/inductor/passes.py",
    _ROOT / "runtime/torch_compat/inductor.py",
    _ROOT / "runtime/dispatch/tree.py",
    _ROOT / "runtime/inductor/persistent_reduction.py",
]
_FILES["runtime.inductor.compiled_copy"] = [
    _ROOT / "runtime/inductor/compiled_copy.py",
    *_FILES["runtime.inductor.options"],
]
_FILES["runtime.inductor.standalone"] = [_ROOT / "runtime/inductor/standalone.py", *_FILES["runtime.inductor.options"]]
_FILES["runtime.inductor.aoti"] = [
    _ROOT / "runtime/inductor/aoti.py",
    _ROOT / "runtime/imports/unpacking.py",
    *_FILES["runtime.inductor.standalone"],
]
_FILES["runtime.dispatch.buckets"] = [_ROOT / "runtime/dispatch/buckets.py", *_FILES["runtime.inductor.compiled_copy"]]
for _paths in _FILES.values():
    _paths.append(_ROOT / "runtime/torch_compat/core.py")
_SOURCES = {path: path.read_text(encoding="utf-8") for paths in _FILES.values() for path in paths}
# Named by content, so that exports from different releases can share a process. It is a namespace package,
# so that exports from one release can too, whichever of its files each carries.
PACKAGE = f"lib_{content_hash(''.join(_SOURCES.values()))}"
_CARRIED = re.compile(r"((?:lib|edited)_[0-9a-f]{8})/")


def bundled_files(modules: set[str]) -> dict[str, str]:
    paths = [path for module in sorted(modules) for path in _FILES[module]]
    return {f"{PACKAGE}/{path.relative_to(_ROOT)}": _SOURCES[path] for path in paths}


def renamed_if_edited(files: dict[str, str]) -> dict[str, str]:
    """An author may edit a carried package. Under its old name, Python would take it for the original."""
    originals = bundled_files(set(_FILES))
    for package in sorted({found[1] for path in files if (found := _CARRIED.match(path))}):
        own = {path: text for path, text in files.items() if path.startswith(f"{package}/")}
        if not own.items() <= originals.items():
            name = f"edited_{content_hash(''.join(own[path] for path in sorted(own)))}"
            files = {path.replace(package, name): text.replace(package, name) for path, text in files.items()}
    return files
