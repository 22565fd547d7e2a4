"""Whatever is truncated or half deleted in the cache is built again."""

import errno
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from kernelarc import MachineError
from kernelarc.guard.compiler_caches import mended_caches
from kernelarc.problem import extension
from kernelarc.problem.reference import import_source
from kernelarc.runtime.cuda import nvrtc
from kernelarc.runtime.imports.unpacking import unpacked
from kernelarc.runtime.inductor import aoti
from kernelarc.runtime.plans import import_anew

HARMS = {
    "deleted": Path.unlink,
    "emptied": lambda path: os.truncate(path, 0),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
}
KERNEL = f"triton/{'A' * 52}"
OTHER_KERNEL = f"triton/{'B' * 52}"
GRAPH = f"inductor/aa/{'c' * 52}"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELARC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=HARMS)
def harm(request):
    return HARMS[request.param]


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def write(cache, *names):
    for name in names:
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_text("some content")


def test_unpacked_sources(cache, harm, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    files = {"solution.py": "first = 1\nsecond = 2\n", "lib/kernel.cu": "// a kernel\n"}
    import_anew(unpacked(files) / "solution.py")
    for path in files_in(cache):
        harm(path)
        assert import_anew(unpacked(files) / "solution.py").second == 2
        assert (unpacked(files) / "lib/kernel.cu").read_text() == files["lib/kernel.cu"]


def test_references_are_rewritten_and_private(cache, harm):
    module = import_source("first = 1\nsecond = 2\n")
    assert not (cache / "references").stat().st_mode & 0o077 and not os.stat(module.__file__).st_mode & 0o077
    for path in files_in(cache):
        harm(path)
    assert import_source("first = 1\nsecond = 2\n").second == 2


def test_nvrtc_binaries(cache, harm, tmp_path):
    (path := tmp_path / "nothing.cu").write_text("__global__ void nothing() {}")
    built = nvrtc.build(path, "nothing", ["-arch=sm_90"])
    [entry] = files_in(cache)
    harm(entry)
    assert nvrtc.build(path, "nothing", ["-arch=sm_90"]) == built


def test_libraries(cache, harm, monkeypatch):
    builds = []

    def build(*arguments):
        write(folder := arguments[-1], aoti._CODE, aoti._FACTS)
        (folder / aoti._DIGEST).write_bytes(aoti._digest(folder))
        builds.append(folder)

    class Library:
        def __init__(self, folder, *_):
            self.code = (folder / aoti._CODE).read_text()

        def __call__(self, tensors):
            return self.code

    def call():
        return aoti.compiled_ahead()(lambda x: x)(torch.ones(1))

    monkeypatch.delenv("TORCH_COMPILE_DISABLE", raising=False)
    monkeypatch.setattr(aoti, "_build", build)
    monkeypatch.setattr(aoti, "_Library", Library)
    assert call() == call() == "some content" and len(builds) == 1
    for count, path in enumerate(files_in(cache), 2):
        harm(path)
        assert call() == call() == "some content" and len(builds) == count
    assert len(list((cache / "ahead").iterdir())) == 1


def test_an_extensions_sources(cache, harm, tmp_path):
    write(tmp_path / "given", "main.cpp", "include/helper.h")
    extension._mirror(tmp_path / "given", cache)
    untouched = (cache / "main.cpp").stat()
    harm(cache / "include/helper.h")
    extension._mirror(tmp_path / "given", cache)
    assert (cache / "include/helper.h").read_text() == "some content"
    assert (cache / "main.cpp").stat().st_ino == untouched.st_ino


def test_compilers_lose_their_damaged_entries_and_nothing_else(cache, harm):
    damaged = [f"{KERNEL}/k.cubin", f"{GRAPH}.py", "extensions/0123abcd/main/build.ninja", "triton/mine/notes.txt"]
    sound = [f"{OTHER_KERNEL}/k.cubin", f"{GRAPH}.cpp", "triton/mine/setup.py"]
    with mended_caches():
        write(cache, *damaged, *sound, f"{KERNEL}/k.json")
    for name in damaged:
        harm(cache / name)
    with mended_caches():
        assert not any((cache / name).exists() for name in (KERNEL, f"{GRAPH}.py", "extensions/0123abcd"))
        assert all((cache / name).exists() for name in sound)


def test_without_its_notes_no_entry_is_trusted(cache, harm):
    with mended_caches():
        write(cache, f"{GRAPH}.py", f"{KERNEL}/k.cubin")
    for path in files_in(cache):
        harm(path)
    with mended_caches():
        assert not (cache / f"{GRAPH}.py").exists() and not (cache / KERNEL / "k.cubin").exists()


def test_nothing_is_removed_while_another_judge_compiles(cache):
    with mended_caches():
        write(cache, f"{GRAPH}.py")
    with mended_caches():
        os.truncate(cache / f"{GRAPH}.py", 1)
        with mended_caches():
            pass
        assert (cache / f"{GRAPH}.py").exists()
    assert not (cache / f"{GRAPH}.py").exists()


def test_what_a_killed_compiler_left_unfinished_is_removed(cache):
    whole, cut, empty = (cache / f"{GRAPH}.{ending}" for ending in ("main.so", "cut.so", "py"))
    with mended_caches():
        whole.parent.mkdir(parents=True)
        for path in (whole, cut, empty):
            shutil.copyfile(torch._C.__file__, path)
        HARMS["halved"](cut)
        HARMS["emptied"](empty)
        for path in (whole, cut, empty):
            os.utime(path, (0, 0))
    assert whole.exists() and not cut.exists() and not empty.exists()


def test_a_full_disk_is_named(cache, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    import_source("")
    monkeypatch.setattr(Path, "write_text", full)
    with pytest.raises(MachineError, match=f"{cache}/references/.*No space left"):
        import_source("x = 1")
