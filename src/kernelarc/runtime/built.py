"""Puts the kernels that a package carries where Triton and Inductor look for them.

NVRTC's binaries and AOTInductor's libraries are read where they are. All are found by the compiler's own key, so on
another torch or GPU they are passed over.
"""

import contextlib
import json
import zipfile
import zlib
from pathlib import Path

import torch

BUILT = "built_kernels"  # beside a result's `solution.py`
ARCHIVE = "caches.zip"  # which has a checksum for each file
GROUP = "__grp__"  # begins the name of Triton's list of a kernel's files


def inductor_member() -> str:
    """Returns the name of Inductor's artefacts, which only this version of torch can read."""
    return f"inductor-{torch.__version__}.bin"


def fill_caches(folder: Path) -> None:
    """`folder` is that of a result. What is damaged or cannot be written is compiled when it is needed."""
    with contextlib.suppress(OSError, ImportError, zipfile.BadZipFile, zlib.error):
        with zipfile.ZipFile(folder / BUILT / ARCHIVE) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        _fill_triton({name: data for name, data in members.items() if "/" in name})
        if artefacts := members.get(inductor_member()):
            torch.compiler.load_cache_artifacts(artefacts)


def _fill_triton(members: dict[str, bytes]) -> None:
    """A list of files comes last, since with it Triton takes the kernel to be whole."""
    for member in sorted(members, key=lambda member: GROUP in member):
        from triton.runtime.cache import FileCacheManager

        key, name = member.split("/")
        cache = FileCacheManager(key)
        if cache.has_file(name):
            continue
        if name.startswith(GROUP):
            paths = {file: cache.get_file(file) for file in json.loads(members[member])}
            cache.put_group(name.removeprefix(GROUP), paths)
        else:
            cache.put(members[member], name)
