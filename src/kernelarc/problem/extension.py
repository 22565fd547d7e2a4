"""Builds C++ and CUDA sources as a torch extension, once, as SOL-ExecBench would."""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension


def _mirror(folder: Path, copy: Path) -> None:
    """Writes only the files that are missing or differ, so that Ninja sees no other change."""
    for source in folder.rglob("*"):
        target = copy / source.relative_to(folder)
        if source.is_file() and not (target.is_file() and target.read_bytes() == source.read_bytes()):
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=target.parent, delete=False) as partial:
                partial.write(source.read_bytes())
            os.replace(partial.name, target)


def build(folder: Path, cflags: list[str], cuda_cflags: list[str], ld_flags: list[str]) -> Any:
    """`folder` is named by its content."""
    # Ninja rebuilds when a path changes, so it gets a copy that stays put.
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root())
    copy = root / "sources" / folder.name
    _mirror(folder, copy)
    sources = sorted(path for path in copy.rglob("*") if path.suffix in (".cu", ".cpp", ".cc", ".cxx", ".c"))
    if torch.cuda.is_available() and not any("-gencode" in flag or "-arch" in flag for flag in cuda_cflags):
        major, minor = torch.cuda.get_device_capability()
        architecture = f"{major}{minor}{'a' if major >= 9 else ''}"
        cuda_cflags = [*cuda_cflags, f"-gencode=arch=compute_{architecture},code=sm_{architecture}"]
    cutlass = Path(os.environ.get("CUTLASS_DIR", "/usr/local/cutlass"))
    return cpp_extension.load(
        folder.name,
        [str(path) for path in sources],
        extra_cflags=cflags,
        extra_cuda_cflags=cuda_cflags,
        extra_ldflags=[flag for flag in ld_flags if flag != "-lcuda" or torch.cuda.is_available()],
        extra_include_paths=[str(copy), str(cutlass / "include"), str(cutlass / "tools/util/include")],
    )
