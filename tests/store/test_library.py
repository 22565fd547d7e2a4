"""The library's files, and the commands on them."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kernelarc.cli.main import app
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.structure import Call, Structure
from kernelarc.store.library import VARIABLE, Card, Entry, Measurement, add_entry, named_libraries, read_libraries

STRUCTURE = Structure(inputs=["float32, rank 1"], calls=[Call("aten.sin.default(self=_)", (0,), ())], results=[1])
KERNEL = Candidate(files={"solution.py": "raise SystemExit\nfrom a.b import run\n", "a/b.py": "run = abs\n"})


def entry(device="one card"):
    evidence = [Measurement(device=device, inputs="8", knobs={"BLOCK": 4}, seconds=1, built_in_seconds=3)]
    card = Card(author="ann", idea="[b]no \x1b sine", files=list(KERNEL.files), evidence=evidence, structure=STRUCTURE)
    return Entry("sin-1", card, KERNEL, "def run(x): ...\n")


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(tmp_path / "library"))
    assert add_entry(tmp_path / "library", entry())
    return tmp_path / "library"


def command(*arguments):
    return CliRunner().invoke(app, ["library", *map(str, arguments)], catch_exceptions=False).stdout


def test_entries_travel_as_plain_files_and_none_of_their_code_runs(library, tmp_path):
    assert read_libraries([library]) == [entry()]
    assert "3.00x" in command("list") and "\x1b" not in command("show", "sin-1")
    command("export", "-o", tmp_path / "shared")
    add_entry(tmp_path / "shared", entry("another card"))
    assert "Added evidence" in command("import", tmp_path / "shared" / "sin-1")
    shown = json.loads(command("show", "sin-1", "--json"))
    assert [one["device"] for one in shown["evidence"]] == ["one card", "another card"]
    assert shown["source"] == KERNEL.files
    (library / "sin-1" / "notes.md").write_text("mine")
    command("remove", "sin-1")
    assert [path.name for path in library.rglob("*")] == ["sin-1", "notes.md"] and "no entry" in command("list")
    assert len(json.loads(command("list", "--json", "--library", tmp_path / "shared"))["entries"]) == 1


def test_no_library_is_used_unless_it_is_named(library, monkeypatch):
    monkeypatch.chdir(library)
    monkeypatch.setenv(VARIABLE, ":")
    assert named_libraries() == []
    with pytest.raises(InputError, match="no library is named"):
        command("list")
    assert CliRunner().invoke(app, ["library", "list", "--library", ""]).exit_code == 2
    assert "no entry" in command("list", "--library", "~nobody-at-all/kernels")


def test_files_that_an_editor_has_saved_hold_the_same_entry(library):
    for path in filter(Path.is_file, library.rglob("*")):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_libraries([library]) == [entry()]


def test_an_edited_entry_is_not_overwritten_and_a_name_is_no_path(library):
    (library / "sin-1" / "source" / "a" / "b.py").write_text("run = max\n")
    with pytest.raises(InputError, match="left as it is"):
        add_entry(library, entry())
    with pytest.raises(InputError, match="no entry"):
        command("remove", "../library/sin-1")


def edited(**changes):
    return lambda folder: (folder / "entry.json").write_text(json.dumps(entry().card.model_dump() | changes))


def linked(name):
    def move_out(folder):
        (folder / name).symlink_to((folder / name).rename(folder.parent.parent / "elsewhere"))

    return move_out


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "entry.json").write_text("{\n<<<<<<< HEAD"), "line 2: not valid JSON"),
        (edited(format=2), "field format"),
        (edited(files=["solution.py", "../reference.py"]), "not a path inside"),
        (edited(files=["solution.py", "gone.py"]), "gone.py is missing"),
        (edited(function="run; import os"), "field function"),
        (edited(structure=STRUCTURE.model_dump() | {"results": [2]}), "a result is none of its calls"),
        (lambda folder: (folder / "source" / "solution.py").write_text("#" * 1_000_001), "limit of 1,000,000"),
        (edited(structure=STRUCTURE.model_dump() | {"calls": [["f", [0], [1, 0]]]}), "not numbered in the order"),
        (edited(evidence=[{"device": "", "inputs": "", "seconds": 1e300, "built_in_seconds": 1e-300}]), "seconds"),
        (linked("source/solution.py"), "leads out of its entry"),
        (linked("entry.json"), "leads out of its entry"),
        (linked(""), "must lie in its library"),
    ],
)
def test_a_damaged_entry_gets_one_message_and_can_be_removed(library, damage, message):
    damage(library / "sin-1")
    with pytest.raises(InputError, match=message) as refusal:
        command("list")
    assert "sin-1" in str(refusal.value) and "\n" not in str(refusal.value)
    command("remove", "sin-1")
    assert read_libraries([library]) == []
