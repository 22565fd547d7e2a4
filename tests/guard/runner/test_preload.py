"""The rest of the suite tells Inductor that the processor's vector instructions work, and so never tries them."""

from types import SimpleNamespace

from torch._inductor import cpu_vec_isa

from kernelarc.guard.runner.preload import _pick_vector_instructions


def test_vector_instructions_that_worked_are_not_tried_again(monkeypatch, tmp_path):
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
