"""What the fork server does to Inductor, for all runners."""

import ctypes
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch._inductor import cpp_builder, cpu_vec_isa

from kernelarc.guard.runner.preload import _pick_vector_instructions, preload_inductor


def test_vector_instructions_that_worked_are_not_tried_again(monkeypatch, tmp_path):
    """The rest of the suite tells Inductor that they work, and so never tries them."""
    instructions = SimpleNamespace(build_arch_flags=lambda: "-mavx2")
    tried = []
    answers = []

    def check_build(_, code):
        tried.append(code)
        return code == "works"

    def pick():
        answers.append([cpu_vec_isa.VecISA.check_build(instructions, code) for code in ("works", "fails")])

    monkeypatch.setenv("KERNELARC_CACHE", str(tmp_path))
    monkeypatch.setattr(cpu_vec_isa.VecISA, "check_build", check_build)
    monkeypatch.setattr(cpu_vec_isa, "pick_vec_isa", pick)
    for torch_key in (b"one", b"one", b"another"):
        _pick_vector_instructions(torch_key)
    assert answers == [[True, False]] * 3
    assert tried == ["works", "fails", "fails", "works", "fails"]


def test_a_build_that_is_cut_off_leaves_no_library(monkeypatch, tmp_path):
    monkeypatch.setattr(cpp_builder.CppBuilder, "build", cpp_builder.CppBuilder.build)
    preload_inductor(on_cpu=False)
    (source := tmp_path / "answer.cpp").write_text('extern "C" int answer() { return 42; }')
    builder = cpp_builder.CppBuilder("answer", [str(source)], cpp_builder.CppOptions(), str(tmp_path))
    library = Path(builder.get_target_file_path())
    compile_whole = cpp_builder.run_compile_cmd

    def cut_off(command, cwd):
        compile_whole(command, cwd)
        [written] = tmp_path.glob(f"{library.name}*")
        os.truncate(written, 10)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cpp_builder, "run_compile_cmd", cut_off)
        builder.build()
    assert not library.exists()
    builder.build()
    assert ctypes.CDLL(str(library)).answer() == 42
