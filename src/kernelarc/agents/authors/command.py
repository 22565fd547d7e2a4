"""Any coding-agent program as a writer: it runs in a scratch folder, once a turn."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from kernelarc.agents.authors.author import Answer
from kernelarc.agents.authors.intake import one_paragraph
from kernelarc.agents.authors.reply import Unusable
from kernelarc.agents.protocol import Paused
from kernelarc.guard.fault import Cancelled
from kernelarc.problem.candidate import ENTRY, Candidate, load_candidate
from kernelarc.problem.errors import InputError

BRIEF = "BRIEF.md"
_POLL_SECONDS = 0.1
_READ_BYTES = 1 << 20
_MOST_OUTPUT_BYTES = 256 << 20
# The pipe closes however KernelArc ends, and the program's whole group then ends with it.
_WATCHED = '(read _ < /dev/fd/"$1"; rm -rf "$2"; kill -s KILL 0) & exec sh -c "$3"'


def anchored(command: str) -> str:
    """With the paths in it made absolute, as it will run in another folder. Raises InputError."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"--agent-command cannot be read: {error}") from error
    program = next((word for word in words if not re.match(r"\w+=", word)), "")
    is_known = subprocess.run(["sh", "-c", 'command -v "$1"', "sh", program], capture_output=True).returncode == 0
    if not (program and (is_known or shutil.which(os.path.expanduser(program)) or program[0] in "$({")):
        raise InputError(f"--agent-command names no program that can be run: {program!r}")

    def absolute(word: re.Match[str]) -> str:
        is_local = word[0] not in (ENTRY, BRIEF) and os.path.isfile(word[0]) and ("/" in word[0] or "." in word[0])
        return shlex.quote(os.path.abspath(word[0])) if is_local else word[0]

    return re.sub(r"""'[^']*'|"[^"]*"|[^\s'";|&<>()=]+""", absolute, command)


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _READ_BYTES))
    return file.read().decode(errors="replace")


class CommandWriter:
    works_on_files = True

    def __init__(self, command: str, seconds: float, stop: threading.Event) -> None:
        self._command = command
        self._seconds = seconds
        self._stop = stop

    def ask(self, text: str, files: Mapping[str, str]) -> Answer:
        with (
            tempfile.TemporaryDirectory(prefix="kernelarc-", ignore_cleanup_errors=True) as name,
            tempfile.TemporaryFile() as output,
            tempfile.TemporaryFile() as errors,
        ):
            Candidate(files={**files, BRIEF: text}).write(folder := Path(name))
            before = self._solution(folder)
            status = self._run(folder, output, errors)
            written = after if files and (after := self._solution(folder)) != before else None
            if status is None and not written:
                raise Unusable(f"the turn was ended after {self._seconds:g} s, with solution.py unchanged")
            if status and not written:
                said = one_paragraph((_tail(errors) or _tail(output))[-2000:], 2000)[-300:]
                raise Paused(f"the command exited with status {status}: {said or 'it printed nothing'}")
            return Answer(_tail(output), written)

    def _solution(self, folder: Path) -> Candidate | None:
        return load_candidate(folder) if (folder / ENTRY).is_file() else None

    def _run(self, folder: Path, output: IO[bytes], errors: IO[bytes]) -> int | None:
        """Its exit status, or None if it had to be ended."""
        theirs, ours = os.pipe()
        with (folder / BRIEF).open("rb") as brief, open(theirs, "rb"), open(ours, "wb"):
            process = subprocess.Popen(
                ["sh", "-c", _WATCHED, "sh", str(theirs), str(folder), self._command],
                cwd=folder,
                stdin=brief,
                stdout=output,
                stderr=errors,
                pass_fds=[theirs],
                start_new_session=True,
            )
            deadline = time.monotonic() + self._seconds
            try:
                while (status := process.poll()) is None and time.monotonic() < deadline:
                    if self._stop.wait(_POLL_SECONDS):
                        raise Cancelled
                    if max(os.fstat(file.fileno()).st_size for file in (output, errors)) > _MOST_OUTPUT_BYTES:
                        raise Unusable(f"the program printed more than {_MOST_OUTPUT_BYTES >> 20} MB")
                return status
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
