"""The one way to write where a user says: all or nothing, and never over a file of the user's.

A hidden record beside each output lists its files' digests, as `sha256sum` would. It travels with a copy or a commit,
so any machine can tell KernelArc's own unedited files from all others.
"""

import contextlib
import errno
import glob
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from kernelarc.problem.errors import InputError, MachineError

_RECORD_LINE = re.compile(r"([0-9a-f]{64})  ([^\0]+)")
_FAULTS_OF_THE_MACHINE = (errno.ENOSPC, errno.EDQUOT, errno.EIO)
_FORCE = "Choose another path, or give --force (in Python, force=True)"


def write_folder(
    folder: Path, files: Mapping[str, str | bytes], kind: str, *, force: bool = False, is_shared: bool = True
) -> None:
    """Replaces the last output of this `kind` in the folder. Files that the user has added stay.

    Unless `is_shared`, the first output needs a folder that is new or empty.
    """
    output = _Output(folder, kind, {name: _as_bytes(content) for name, content in files.items()})
    with _explained(folder):
        if not (is_shared or force or output.has_record) and folder.is_dir() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty, and holds no {kind} that KernelArc has a record of. {_FORCE}")
        output.write(force)


def write_file(path: Path, content: str | bytes, *, force: bool = False) -> None:
    data = _as_bytes(content)
    with _explained(path):
        if _is_device(path):
            with path.open("ab") as device:
                device.write(data)
        else:
            _Output(path.parent, path.name, {path.name: data}).write(force)


def check_file(path: Path, *, force: bool = False) -> None:
    """Refuses what `write_file` would, before the work that makes the content."""
    with _explained(path):
        if not _is_device(path):
            _Output(path.parent, path.name, {path.name: None}).in_the_way(force)


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def _is_device(path: Path) -> bool:
    """Such as /dev/stdout or a pipe, where nothing can be lost."""
    return path.is_char_device() or path.is_fifo() or str(path).startswith(("/dev/std", "/dev/fd/"))


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = MachineError if error.errno in _FAULTS_OF_THE_MACHINE else InputError
        raise kind(f"cannot write {path}: {error.strerror or error}") from error


def _digest(data: bytes) -> str:
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()  # git may change line endings


def _is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.name) and not path.is_absolute() and ".." not in path.parts and "\n" not in name


class _Output:
    def __init__(self, folder: Path, name: str, files: Mapping[str, bytes | None]) -> None:
        """A file's content is None while it is not known."""
        self._folder = folder
        self._record = folder / f".{name}.kernelarc"
        self._files = files

    @property
    def has_record(self) -> bool:
        return self._record.is_file()

    def _recorded(self) -> dict[str, str] | None:
        """The digests of the last output by name, or None if something else is in the record's place."""
        if not os.path.lexists(self._record):
            return {}
        if self._record.is_symlink() or not self._record.is_file():
            return None
        digests = {}
        for line in self._record.read_text(encoding="utf-8", errors="replace").splitlines():
            found = _RECORD_LINE.fullmatch(line)
            if not found or not _is_inside(found[2]):
                return None
            digests[found[2]] = found[1]
        return digests

    def _obstacle(self, name: str) -> Path | None:
        """What is at the name, or is no real folder on the way to it. Links are never followed."""
        path = self._folder
        for part in PurePosixPath(name).parts:
            path /= part
            if path.is_symlink() or not path.is_dir():
                break
        return path if os.path.lexists(path) else None

    def in_the_way(self, force: bool) -> list[Path]:
        """The files that this output replaces or outdates. Raises InputError if one of them is the user's."""
        self._check_places()
        recorded = self._recorded()
        objections = {self._record: "is not a record that KernelArc wrote"} if recorded is None else {}
        recorded = recorded or {}
        paths = [self._record] if os.path.lexists(self._record) else []
        for name in dict.fromkeys([*self._files, *recorded]):
            path = self._obstacle(name)
            if path is None:
                continue
            is_plain = path == self._folder / name and path.is_file() and not path.is_symlink()
            if not is_plain and name not in self._files:
                continue  # the user has put something else where a stale file was
            paths.append(path)
            if path.is_symlink():
                objections[path] = "is a link that KernelArc did not make"
            elif not is_plain:
                objections[path] = "was not written by KernelArc"
            elif not self._is_ours(name, recorded):
                is_edited = name in recorded
                objections[path] = "was edited since KernelArc wrote it" if is_edited else "is not known as KernelArc's"
        if objections and not force:
            path, objection = next(iter(objections.items()))
            others = f" ({len(objections) - 1} more files are in the way)" if len(objections) > 1 else ""
            raise InputError(f"{path} {objection}{others}, so nothing was written. {_FORCE}")
        return list(dict.fromkeys(paths))

    def _is_ours(self, name: str, recorded: Mapping[str, str]) -> bool:
        """A file that already holds the new content loses nothing either."""
        found = _digest((self._folder / name).read_bytes())
        new = self._files.get(name)
        return found == recorded.get(name) or (new is not None and found == _digest(new))

    def _check_places(self) -> None:
        """Refuses what no `force` could put right."""
        nearest = next(path for path in (self._folder, *self._folder.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise InputError(f"cannot write in {self._folder}: {nearest} is not a folder")
        if not os.access(nearest, os.W_OK):
            raise InputError(f"cannot write in {self._folder}: {nearest} is read-only")
        for name in [*self._files, self._record.name]:
            if not _is_inside(name):
                raise InputError(f"{name!r} is not the name of a file in {self._folder}")
            path = self._obstacle(name)
            if path and path.is_dir() and not path.is_symlink():
                raise InputError(f"{path} is a folder, where a file must go: move it, or choose another path")

    def write(self, force: bool) -> None:
        outdated = self.in_the_way(force)
        contents = {name: data or b"" for name, data in self._files.items()}
        known = self._recorded() or {}
        for name in self._files:
            if not force and name not in known and self._folder / name in outdated:
                # It holds this content already, and may be the user's: recorded, it could later be removed as stale.
                outdated.remove(self._folder / name)
                del contents[name]
        record = "".join(f"{_digest(data)}  {name}\n" for name, data in sorted(contents.items()))
        contents[self._record.name] = record.encode(errors="replace")
        with contextlib.ExitStack() as undo:
            _make_folder(self._folder, undo)
            scratch = Path(tempfile.mkdtemp(prefix=".kernelarc-", dir=self._folder))
            undo.callback(_remove_scratch, scratch)
            staged = {}
            for number, (name, data) in enumerate(contents.items()):
                path = self._folder / name
                staged[path] = scratch / f"new-{number}"
                staged[path].write_bytes(data)
                if path in outdated and not path.is_symlink():
                    shutil.copymode(path, staged[path])  # a private file stays private
            for number, path in enumerate(outdated):
                _move(path, scratch / f"old-{number}", undo)
            for path, new in staged.items():
                _make_folder(path.parent, undo)
                _move(new, path, undo)
            undo.pop_all()
        shutil.rmtree(scratch, ignore_errors=True)
        for path in outdated:
            self._tidy_after(path)

    def _tidy_after(self, path: Path) -> None:
        """Python would trust the old bytecode of a file of the same size, written in the same second."""
        cache = path.parent / "__pycache__"
        with contextlib.suppress(OSError):  # the first folder that still holds something ends it
            if path.suffix == ".py" and cache.is_dir() and not cache.is_symlink():
                for compiled in cache.glob(f"{glob.escape(path.stem)}.*.pyc"):
                    compiled.unlink()
                cache.rmdir()
            for parent in path.relative_to(self._folder).parents[:-1]:
                (self._folder / parent).rmdir()


def _make_folder(folder: Path, undo: contextlib.ExitStack) -> None:
    for path in reversed([folder, *folder.parents]):
        if not path.is_dir():
            path.mkdir(exist_ok=True)
            undo.callback(_remove_if_empty, path)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _remove_scratch(scratch: Path) -> None:
    """An old file that could not be moved back stays in it."""
    for path in scratch.glob("new-*"):
        path.unlink()
    _remove_if_empty(scratch)


def _move(source: Path, target: Path, undo: contextlib.ExitStack) -> None:
    def move_back() -> None:
        if not os.path.lexists(source):
            target.rename(source)

    undo.callback(move_back)  # first, since an interrupt may come just after the move
    source.rename(target)
