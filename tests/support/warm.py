"""The `kernelarc` command in a process forked from one that has its imports, which would take it seconds."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["kernelarc.cli.main", "kernelarc.cli.campaigns", "kernelarc.campaign.run"])


def _main(arguments, folder, environment, streams):
    from kernelarc.cli.main import main
    from tests.support import warm_server

    warm_server.use()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    warm_server.follow_the_switch()
    for number, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    sys.argv = ["kernelarc", *arguments]
    main()


def run(arguments, timeout, cwd=None, env=None):
    """As `subprocess.run`, with its output captured as text."""
    with tempfile.TemporaryDirectory() as scratch:
        streams = [Path(scratch, name) for name in ("out", "err")]
        process = _CONTEXT.Process(target=_main, args=(arguments, cwd or Path.cwd(), dict(env or os.environ), streams))
        process.start()
        try:
            process.join(timeout)
            assert process.exitcode is not None, f"kernelarc {arguments} did not end"
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in streams))
