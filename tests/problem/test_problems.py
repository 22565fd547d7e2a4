import json
import random

import pytest
import safetensors.torch
import torch

from kernelarc.problem.candidate import load_candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.formats import expression
from kernelarc.problem.locate import bundled_names, load_problem
from kernelarc.problem.reference import Reference
from tests.support.helpers import problem, write_problem

CPU = torch.device("cpu")
DOUBLE = "def run(x):\n    return x * 2  # déjà vu"


def drawn(inputs, **options):
    loaded = problem(f"def run({', '.join(inputs)}): ...", inputs, **options)
    return dict(zip(inputs, Reference(loaded, CPU).draw(loaded.workloads[0]), strict=True))


def test_bundled_problems():
    bound = ["moe-backward", "nvfp4-attention", "paged-prefill"]
    assert bundled_names() == ["decoder-layer", "demo", "gemm", *bound, "projection", "qr"]
    assert [len(load_problem(name).workloads) for name in bound] == [3, 4, 6]
    tokens = [w.axes["batch"] * w.axes["seq"] for w in load_problem("projection").workloads]
    assert tokens == [256, 512, 586, 1024, 1571, 2048, 4096, 4106, 7976, 8192]
    assert [workload.timed for workload in load_problem("demo").workloads] == [True, True, False]


def test_a_name_picks_the_distribution():
    square = [256, 256]
    values = drawn(dict.fromkeys(["x", "q_proj", "input_norm_weight", "causal_mask", "cos", "running_var"], square))
    assert values["x"].std() == pytest.approx(1, rel=0.05)
    assert values["q_proj"].std() == pytest.approx(1 / 16, rel=0.05)
    assert (values["input_norm_weight"] == 1).all()
    assert torch.equal(values["causal_mask"] == 0, torch.ones(square, dtype=torch.bool).tril())
    assert values["cos"].abs().max() <= 1 and values["running_var"].min() >= 0.1


def test_scalars_zero_dimensional_tensors_and_expressions():
    axes = {
        "n": {"type": "var"},
        "quad": {"type": "expr", "expression": "double * 2"},
        "double": {"type": "expr", "expression": "n + n"},
    }
    values = drawn({"eps": 0.5, "point": [], "x": ["quad", "1"]}, workloads=[{"n": 3}], axes=axes)
    assert (values["eps"], values["point"].shape, values["x"].shape) == (0.5, (), (12, 1))


def test_the_misspelt_ratio_is_ignored_with_a_note():
    loaded = problem(DOUBLE, {"x": [4]}, [{"tolerance": {"required_match_ratio": 0.5}}] * 2)
    assert loaded.workloads[0].tolerance.matched_ratio == 0.99
    assert len(loaded.notes) == 1


def test_safetensors_are_found_above_the_problem_and_named_when_missing(tmp_path):
    folder = write_problem(tmp_path / "set" / "one", DOUBLE, {"x": [4]})
    source = {"type": "safetensors", "path": "blob/x.safetensors", "tensor_key": "x"}
    (folder / "workload.jsonl").write_text(json.dumps({"axes": {}, "inputs": {"x": source}}))
    with pytest.raises(InputError, match=r"blob/x\.safetensors"):
        load_problem(str(folder))
    (tmp_path / "x.safetensors").touch()  # another data set's
    with pytest.raises(InputError, match=r"blob/x\.safetensors"):
        load_problem(str(folder))
    (tmp_path / "blob").mkdir()
    safetensors.torch.save_file({"x": torch.arange(4.0)}, tmp_path / "blob" / "x.safetensors")
    loaded = load_problem(str(folder))
    assert Reference(loaded, CPU).draw(loaded.workloads[0])[0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("\n" + text + "\n\n").replace("\n", "\r\n").encode(),
        lambda text: (f"[{','.join(text.splitlines())}]" if "uuid" in text else text).encode(),
    ],
)
def test_files_as_people_save_them(save, tmp_path):
    folder = write_problem(tmp_path / "mes problèmes", DOUBLE, {"x": ["n"]}, [{"n": 1}, {"n": 2}])
    clean = load_problem(str(folder))
    for path in folder.iterdir():
        path.write_bytes(save(path.read_text()))
    assert load_problem(str(folder)) == clean


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("workload.jsonl", '{"axes": {"n": 1}}\n{"axes": {"n": -1}}', r"line 2: field axes\.n"),
        ("workload.jsonl", '{"axes": {}}', "no value for axis 'n'"),
        ("workload.jsonl", '{"axes": ', "line 1: not valid JSON"),
        ("workload.jsonl", "[" * 100_000, "nested too deeply"),
        ("workload.jsonl", "", "no timed workload"),
        ("definition.json", '{"name": "x", "outputs": {}}', "field inputs"),
    ],
)
def test_bad_files_name_the_cause(name, text, message, tmp_path):
    (write_problem(tmp_path, DOUBLE, {"x": ["n"]}, [{"n": 1}]) / name).write_text(text)
    with pytest.raises(InputError, match=message):
        load_problem(str(tmp_path))


def test_an_expression_gives_a_size_or_a_value_error():
    rng = random.Random(0)
    sizes = 0
    pieces = ["n", "2", "9", "0", "+", "-", "*", "**", "//", "/", "%", "(", ")", ".", "f(", "'", "1e308"]
    for _ in range(5000):
        text = " ".join(rng.choices(pieces, k=rng.randint(1, 7)))
        try:
            size = expression.evaluate(text, lambda _: 6)
        except ValueError:
            continue
        sizes += 1
        assert size == eval(text, {"n": 6})
    assert sizes > 100


def test_a_candidate_brings_the_local_modules_it_imports(tmp_path):
    for name, text in {"main.py": "import tiles, torch", "tiles.py": "from maths import gcd", "maths.py": ""}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "unrelated.py").write_text("")
    assert set(load_candidate(tmp_path / "main.py").files) == {"main.py", "tiles.py", "maths.py"}


def test_a_solution_reads_empty_sources_from_beside_it_and_stays_in_its_folder(tmp_path):
    def solution(path):
        written = {"spec": {"entry_point": f"{path}::go"}, "sources": [{"path": path, "content": ""}]}
        (tmp_path / "solution.json").write_text(json.dumps(written))
        return load_candidate(tmp_path / "solution.json")

    (tmp_path / "kernel.py").write_text("go = 1")
    loaded = solution("kernel.py")
    assert (loaded.files, loaded.function, loaded.destination_passing) == ({"kernel.py": "go = 1"}, "go", True)
    with pytest.raises(InputError, match="not a path inside"):
        solution("../kernel.py")
