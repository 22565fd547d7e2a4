"""Nothing of the user's is overwritten or deleted, whichever command writes."""

import errno
import os
import random
import shutil
from pathlib import Path

import pytest

from kernelarc.export.writing import check_file, write_file, write_folder
from kernelarc.problem.errors import InputError, MachineError
from tests.support.helpers import kernelarc

OLD = {"solution.py": "old\n", "lib_1/gpu/gate.py": "gate\n"}
NEW = {"solution.py": "new\n", "lib_2/gpu/gate.py": "gate\n"}


def tree(folder):
    return {
        str(path.relative_to(folder)): path.read_text() if path.is_file() else None
        for path in folder.rglob("*")
        if path.suffix != ".kernelarc"
    }


def files(folder):
    return {name: text for name, text in tree(folder).items() if text is not None}


def test_a_copy_with_other_line_endings_is_replaced_and_stale_files_go(tmp_path):
    write_folder(tmp_path / "first", OLD, "export")
    folder = shutil.copytree(tmp_path / "first", tmp_path / "checkout")
    for path in [folder / "solution.py", folder / ".export.kernelarc"]:
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    (folder / "lib_1/gpu/__pycache__").mkdir()
    (folder / "lib_1/gpu/__pycache__/gate.cpython-312.pyc").touch()
    (folder / "notes").write_text("mine")
    (folder / "solution.py").chmod(0o600)
    write_folder(folder, NEW, "export")
    assert files(folder) == NEW | {"notes": "mine"}
    assert not (folder / "lib_1").exists()
    assert (folder / "solution.py").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["solution.py", "lib_1/gpu/gate.py", "lib_2", ".export.kernelarc"])
def test_what_the_user_wrote_or_edited_yields_only_to_force(name, tmp_path):
    write_folder(tmp_path, OLD, "export")
    (tmp_path / name).write_text("mine")
    before = tree(tmp_path)
    with pytest.raises(InputError, match=f"{name}.*--force"):
        write_folder(tmp_path, NEW, "export")
    assert tree(tmp_path) == before
    write_folder(tmp_path, NEW, "export", force=True)
    assert files(tmp_path).items() >= NEW.items()


@pytest.mark.parametrize(("link", "target"), [("solution.py", "kept/gpu/gate.py"), ("lib_2", "kept"), ("lib_2", "no")])
def test_nothing_is_written_through_a_link(link, target, tmp_path):
    (tmp_path / "kept/gpu").mkdir(parents=True)
    (tmp_path / "kept/gpu/gate.py").write_text("mine")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / link).symlink_to(tmp_path / target)
    with pytest.raises(InputError, match="is a link"):
        write_folder(tmp_path / "out", NEW, "export")
    write_folder(tmp_path / "out", NEW, "export", force=True)
    assert files(tmp_path / "out") == NEW
    assert files(tmp_path / "kept") == {"gpu/gate.py": "mine"}


def test_not_even_force_deletes_a_folder_or_writes_over_a_device(tmp_path):
    (tmp_path / "report.html").mkdir()
    with pytest.raises(InputError, match="is a folder"):
        check_file(tmp_path / "report.html", force=True)
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    write_file(tmp_path / "pipe", "traces", force=True)
    assert os.read(reader, 100) == b"traces"
    os.close(reader)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_at_any_step_leaves_all_as_it_was(failure, tmp_path, monkeypatch):
    write_folder(tmp_path, OLD, "export")
    before = tree(tmp_path)
    steps = []

    def failing(method):
        def step(*arguments):
            steps.append(method)
            if len(steps) == fatal:
                raise failure
            return method(*arguments)

        return step

    monkeypatch.setattr(Path, "rename", failing(Path.rename))
    monkeypatch.setattr(Path, "write_bytes", failing(Path.write_bytes))
    for fatal in range(1, 10):  # three files are written, three moved away and three moved in
        steps.clear()
        with pytest.raises((MachineError, KeyboardInterrupt)):
            write_folder(tmp_path, NEW, "export")
        assert tree(tmp_path) == before, fatal
    write_folder(tmp_path, NEW, "export")
    assert files(tmp_path) == NEW


def test_no_sequence_of_exports_loses_a_text_of_the_users(tmp_path):
    rng = random.Random(0)
    names = ["a.py", "b.py", "lib/a.py", "lib/deep/c.cu"]
    for trial in range(40):
        folder = tmp_path / str(trial)
        users = {}
        for _ in range(8):
            name = rng.choice(names)
            if rng.random() < 0.25 and not (folder / name).exists():
                users[name] = rng.choice("xy")
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(users[name])
                continue
            wanted = {name: rng.choice("xy") for name in rng.sample(names, 2)}
            before = files(folder)
            if any(users.get(name, text) != text for name, text in wanted.items()):
                with pytest.raises(InputError):
                    write_folder(folder, wanted, "export")
                assert files(folder) == before
            else:
                write_folder(folder, wanted, "export")
                assert files(folder) == wanted | users


@pytest.mark.parametrize(
    ("command", "output", "name"),
    [
        (["export"], ".", "solution.py"),
        (["export", "--format", "sol"], "s.json", "s.json"),
        (["export", "--format", "gpumode"], ".", "submission.py"),
        (["brief", "--agent", "ann"], ".", "BRIEF.md"),
        (["report"], "r.html", "r.html"),
    ],
)
def test_each_command_keeps_the_users_file_unless_forced(command, output, name, campaign, tmp_path):
    mine = tmp_path / "out" / name
    mine.parent.mkdir()
    mine.write_text("mine")
    arguments = [*command, campaign, "-o", mine.parent / output]
    assert kernelarc(*arguments).returncode == 2
    assert tree(mine.parent) == {name: "mine"}
    assert kernelarc(*arguments, "--force").returncode == 0
    assert mine.read_text() != "mine"


@pytest.mark.parametrize("command", [["check", "demo", "absent.py", "-o"], ["bench", "ablation", "--plot"]])
def test_a_long_command_refuses_before_its_work(command, tmp_path):
    (tmp_path / "mine.png").write_text("mine")
    finished = kernelarc(*command, tmp_path / "mine.png")
    assert finished.returncode == 2
    assert "--force" in finished.stderr
