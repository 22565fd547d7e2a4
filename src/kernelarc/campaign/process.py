"""A campaign in a process of its own. Settings go in, and events come out, followed by a summary or an error."""

import codecs
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import IO, Any

from kernelarc.campaign.interpreter import whole_process
from kernelarc.campaign.settings import Settings
from kernelarc.campaign.summary import Summary
from kernelarc.problem.errors import InputError, MachineError
from kernelarc.store.folder import read_campaign
from kernelarc.store.records import Event

Outcome = Summary | InputError | MachineError
_CHUNK_BYTES = 1 << 16


def optimize_apart(
    folder: Path, settings: Settings, on_event: Callable[[Event], None], on_output: Callable[[str], object]
) -> Summary:
    """Runs the campaign whose problem is saved in `folder`. `on_output` gets whatever its process prints."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    ours, theirs = Pipe()
    with (
        ours,
        theirs,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(folder)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[theirs.fileno()],
        ) as process,
    ):
        assert process.stdout
        try:
            theirs.close()
            with contextlib.suppress(ConnectionError):  # it has ended already, and its output says why
                ours.send(settings)
            outcome = _follow(ours, process.stdout, on_event, on_output)
        except BaseException:
            process.terminate()
            raise
    if outcome is None:
        raise MachineError(f"the search ended with status {process.returncode}; its verdicts are in {folder}")
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _follow(
    connection: Connection, output: IO[bytes], on_event: Callable[[Event], None], on_output: Callable[[str], object]
) -> Outcome | None:
    """Passes on events and output until both have ended. Gives None if the process died without an outcome."""
    outcome = None
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    sources: list[Any] = [output, connection]
    while sources:
        ready: list[Any] = wait(sources)
        if output in ready:
            chunk = os.read(output.fileno(), _CHUNK_BYTES)
            on_output(decoder.decode(chunk, final=not chunk))
            if not chunk:
                sources.remove(output)
        if connection in ready:
            try:
                message = connection.recv()
            except (EOFError, OSError):
                sources.remove(connection)
                continue
            if isinstance(message, Event):
                on_event(message)
            else:
                outcome = message
    return outcome


class _Reporter:
    """The campaign's observer. Agents announce events from their own threads."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()

    def watch(self, ledger: object, meter: object) -> None:
        """Only a terminal has a live panel."""

    def announce(self, event: Event) -> None:
        self.send(event)

    def send(self, message: Event | Outcome) -> None:
        with self._lock:
            try:
                if not self._connection.closed:
                    self._connection.send(message)
            except ConnectionError:  # the caller has died, so the search stops as it would at Ctrl-C
                self._connection.close()
                os.kill(os.getpid(), signal.SIGTERM)


def _run(folder: Path, settings: Settings, reporter: _Reporter) -> Outcome:
    began = time.monotonic()  # importing torch counts against the budget
    from kernelarc.campaign import run

    try:
        with read_campaign(folder) as store:
            problem = store.problem()
        if problem is None:
            return InputError(f"the campaign in {folder} has no problem")
        return run.optimize(problem, folder, settings, reporter, began)
    except (InputError, OSError) as error:
        return InputError(str(error))
    except MachineError as error:
        return MachineError(str(error))
    except KeyboardInterrupt:
        return MachineError(f"the search was stopped. Every verdict is in {folder}; the same call resumes it")


def _main() -> None:
    descriptor, folder = sys.argv[1:]
    os.set_inheritable(int(descriptor), False)
    with whole_process(), Connection(int(descriptor)) as connection:
        reporter = _Reporter(connection)
        reporter.send(_run(Path(folder), connection.recv(), reporter))


if __name__ == "__main__":
    _main()
