"""The outside agents' commands as MCP tools. Each call is a process, so nothing that it prints reaches the protocol."""

import asyncio
import json
import sys
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from kernelarc import __version__
from kernelarc.cli.options import REJECTED
from kernelarc.cli.pages import paged
from kernelarc.problem.candidate import ENTRY, Candidate

_INSTRUCTIONS = (
    "KernelArc judges faster implementations of one PyTorch computation. Choose a name and keep to it. Call `brief`, "
    "write a candidate, call `submit`, and repeat. Where a brief names a `kernelarc` command, use that tool."
)


async def _command(*arguments: str) -> str:
    if any("\0" in argument for argument in arguments):
        raise ToolError("an argument holds a null character")
    pipes: dict[str, Any] = dict.fromkeys(("stdout", "stderr"), asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", "kernelarc", *arguments, stdin=asyncio.subprocess.DEVNULL, **pipes
    )
    try:
        output, errors = await process.communicate()
    finally:
        if process.returncode is None:  # the client has given up; a submission stays in the queue
            process.terminate()
    if process.returncode not in (0, REJECTED) or not output:
        raise ToolError(errors.decode(errors="replace").strip().rpartition("\n")[2])
    return output.decode(errors="replace")


def _without_log(output: str) -> dict[str, Any]:
    return {key: value for key, value in json.loads(output).items() if key != "log"}


def make_server(campaign: Path) -> MCPServer:
    server = MCPServer("kernelarc", instructions=_INSTRUCTIONS, version=__version__)
    folder = str(campaign)
    briefs: dict[tuple[str, str | None, int | None], list[str]] = {}  # the latest, so that its pages belong together

    @server.tool(structured_output=False)
    async def brief(
        agent: str, strategy: str | None = None, show: int | None = None, page: int = 1, site: str | None = None
    ) -> str:
        """All that you need for your next attempt: problem, device, times, profile, conclusions and your source.

        `strategy` chooses a playbook. `show` gives one attempt's source and profile instead.
        `site` takes one site of the graph, of those that `status` lists, in place of the whole problem.
        A long answer comes in pages: read them all. Page 1 begins a new brief.
        """
        if page == 1 or (agent, site, show) not in briefs:
            options = {"agent": agent, "strategy": strategy, "show": show, "site": site}
            given = [f"--{name}={value}" for name, value in options.items() if value is not None]
            briefs[agent, site, show] = paged(await _command("brief", folder, *given))
        pages = briefs[agent, site, show]
        if not 1 <= page <= len(pages):
            raise ToolError(f"there are pages 1 to {len(pages)}")
        if page == len(pages):
            return pages[-1]
        return f"{pages[page - 1]}\n[Page {page} of {len(pages)}. Call `brief` again as you did, with page={page + 1}.]"

    @server.tool()
    async def submit(
        agent: str,
        idea: str,
        files: dict[str, str] | None = None,
        path: str | None = None,
        queue: bool = False,
        dry_run: bool = True,
        site: str | None = None,
    ) -> dict[str, Any]:
        """Has a candidate checked and timed, and shares the conclusion. This can take minutes.

        Give either `files`, by name, with a solution.py that defines `run`; or the absolute `path` of such a file.
        `idea` says what it changes and which cost that should lower. `queue` leaves it for a later `drain`.
        `site` is the one whose brief it answers, if any. `dry_run` first tries a queued one without its GPU.
        """
        if (files is None) == (path is None) or (files is not None and ENTRY not in files):
            raise ToolError(f"give either `files`, with a {ENTRY} among them, or `path`")
        if wrong := [name for name in files or {} if name.startswith("/") or ".." in PurePosixPath(name).parts]:
            raise ToolError(f"{wrong[0]!r} is not a path inside the solution")
        with tempfile.TemporaryDirectory(prefix="kernelarc-") as scratch:
            try:
                Candidate(files=files or {}).write(Path(scratch))
            except (OSError, ValueError) as error:
                raise ToolError(f"the files cannot be written: {error}") from error
            options = [f"--agent={agent[:200]}", f"--idea={idea[:4000]}", "--json"]
            if queue:
                options.append("--queue")
            if not dry_run:
                options.append("--no-dry-run")
            if site is not None:
                options.append(f"--site={site[:200]}")
            return _without_log(await _command("submit", *options, "--", folder, path or scratch))

    @server.tool()
    async def drain() -> dict[str, Any]:
        """Judges the queued candidates, searches the KNOBS that they declare, and measures the result."""
        return _without_log(await _command("drain", folder, "--json"))

    @server.tool()
    async def status() -> dict[str, Any]:
        """The campaign's result so far, by shape and by agent."""
        return _without_log(await _command("status", folder, "--json"))

    return server
