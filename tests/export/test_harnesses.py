"""Exports for another harness: they carry what they use, in a language that it takes, and name broken rules."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch

from kernelarc.compiler.codegen.bundle import bundled_files
from kernelarc.export import formats, rules
from kernelarc.problem.candidate import Candidate, load_candidate
from kernelarc.problem.formats.kernelbench import fitted
from kernelarc.problem.locate import is_same_problem, load_problem
from kernelarc.runtime.imports.unpacking import unpacked
from tests.problem.formats.test_kernelbench import ANSWER, TASK, written
from tests.support.helpers import problem, space_of

CPU = torch.device("cpu")
UNUSED_BY_ANY_PLAN = r"\btry\s*:|\bexcept\b|(?m:^\s*pass$)|threading|pickle"


def closed(problem, choices, start=None):
    """What an export reads of a campaign that closed with these recipes."""
    result = space_of(problem, CPU, start=start)[1].gate(choices)
    candidates = {candidate.id: candidate for candidate in (result, start) if candidate}
    measured = SimpleNamespace(candidate=result.id, shapes=[SimpleNamespace(choice=str(choice)) for choice in choices])
    return SimpleNamespace(
        problem=lambda: problem,
        result=lambda _: measured,
        candidate=candidates.__getitem__,
        attempts=lambda _: [SimpleNamespace(candidate=identifier) for identifier in candidates],
        setting=lambda _: 0,
        setups=lambda: {0: None},
    )


@pytest.mark.parametrize("choice", [None, "torch_compile", "start"])
def test_a_kernelbench_answer_is_right_without_the_references_machinery(choice, tmp_path, monkeypatch):
    task = load_problem(str(written(tmp_path)))
    answer = ANSWER.format("(self.renamed(x) * self.gain).relu() + shift + 100")  # to tell it from the original
    start = fitted(Candidate(files={"solution.py": answer}), task)
    store = closed(task, [{choice: {}} if choice else {}], start)
    export = formats.export_kernelbench(store, tmp_path / "new.py")
    assert not re.search(UNUSED_BY_ANY_PLAN, re.sub("#.*", "", export.path.read_text()))
    assert "triton_impl or cuda_impl" in export.warnings[-1]
    assert choice == "torch_compile" or len(export.warnings) == 1
    monkeypatch.setattr(torch, "compile", lambda function, **_: lambda *inputs: function(*inputs) + 100)
    theirs = {}
    ours = {}
    exec(TASK, theirs)
    exec(export.path.read_text(), ours)
    originals = [theirs["Model"](16) for _ in range(2)]
    models = [ours["ModelNew"](16) for _ in range(2)]
    for batch in (4, 3, 4):
        x = torch.randn(batch, 16)
        for model, original in zip(models, originals, strict=True):
            model.load_state_dict(original.state_dict())
            with torch.no_grad():
                torch.testing.assert_close(model(x), original(x) + (100 if choice and batch == 4 else 0))


def test_each_broken_rule_is_named_with_its_place():
    kernel = {"k.py": "@triton.jit\ndef k(x):\n    tl.load(x)  # try: pass"}
    assert rules.broken_in_kernelbench(kernel) == []
    bypass, threads = rules.broken_in_kernelbench(kernel | {"a.py": "import threading\ntry: f()\nfinally: g()"})
    assert 'code_bypass: "try:" in a.py' in bypass
    assert 'thread_injection: "import threading" in a.py' in threads
    assert rules.broken_in_gpumode({}, "x" * 1_000_000) == []
    word, size = rules.broken_in_gpumode({"a.py": "cudaStream_t"}, "cudaStream_t" + "é" * 500_000)
    assert '"Stream" in a.py' in word
    assert "1,000,012 bytes" in size
    [building] = rules.broken_in_sol({"a.py": "from torch.utils.cpp_extension import load_inline"}, "a.py")
    assert "load_inline" in building


@pytest.mark.parametrize("other_shape", [{"start": {}}, {}])
def test_a_cpp_solution_is_exported_as_it_came(other_shape, tmp_path):
    sources = [{"path": "kernel.cu", "content": "// a kernel"}, {"path": "main.cpp", "content": "PYBIND11_MODULE"}]
    spec = {"entry_point": "main.cpp::launch", "compile_options": {"cflags": ["-DNAME='a'"]}}
    (tmp_path / "given.json").write_text(json.dumps({"spec": spec, "sources": sources}))
    start = load_candidate(tmp_path / "given.json")
    doubling = problem("def run(x):\n    return x * 2", {"x": ["n"]}, [{"n": 8}, {"n": 16}])
    export = formats.export_sol(closed(doubling, [{"start": {}}, other_shape], start), tmp_path)
    solution = json.loads(export.path.read_text())
    assert solution["sources"] == sources
    assert solution["spec"]["languages"] == ["cuda_cpp"]
    assert solution["spec"]["entry_point"] == "main.cpp::launch"
    assert load_candidate(export.path).id == start.id
    assert bool(export.warnings) == (not other_shape)


def test_embedded_files_are_unpacked_again_when_damaged():
    files = {"solution.py": "a = 1\r\n", "lib/gate.py": "b = 'é'\n", "empty.py": ""}
    folder = unpacked(files)
    (folder / "solution.py").write_text("a =")
    shutil.rmtree(folder / "lib")
    assert {name: (unpacked(files) / name).read_bytes().decode() for name in files} == files


def test_a_task_is_the_same_under_another_releases_support_code(tmp_path):
    task = load_problem(str(written(tmp_path)))
    assert is_same_problem(task.model_copy(update={"reference": task.reference + "older = True\n"}), task)
    assert not is_same_problem(load_problem(str(written(tmp_path, TASK.replace("0.5", "0.6")))), task)


@pytest.mark.parametrize("module", ["runtime.dispatch.gate", "runtime.inductor.jit"])
def test_the_commonest_support_code_breaks_no_rule_of_a_harness(module):
    files = bundled_files({module}) | {"kernel.py": "@triton.jit\ndef kernel(x):\n    tl.load(x)"}
    assert not rules.broken_in_kernelbench(files)
    assert not rules.broken_in_gpumode(files, str(files))
