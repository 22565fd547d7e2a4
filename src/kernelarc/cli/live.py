"""A running campaign: log lines, and on a terminal a live panel below them."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from kernelarc.campaign.summary import summarize_agents
from kernelarc.report.tables import agents_table, event_line, say, speedup_line
from kernelarc.store.records import Event

if TYPE_CHECKING:
    from kernelarc.agents.authors.meter import Meter
    from kernelarc.campaign.ledger import Ledger


class Progress:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._ledger: Ledger | None = None
        self._meter: Meter | None = None

    def watch(self, ledger: "Ledger", meter: "Meter | None") -> None:
        self._ledger = ledger
        self._meter = meter

    def announce(self, event: Event) -> None:
        say(self._console, event_line(event))

    def __rich__(self) -> RenderableType:
        if not (ledger := self._ledger):
            return Text("Running the reference and measuring the device...")
        # Copies, not the ledger's mutex: its holder may be waiting for this console.
        standings = ledger.standings
        budget = ledger.budget
        agents = summarize_agents(list(ledger.lines), standings)
        footer = Table.grid(padding=(0, 2))
        footer.add_row(
            ProgressBar(total=max(budget.seconds, 1), completed=budget.spent, width=20),
            f"{budget.spent:.0f} of {budget.seconds:.0f} s",
            f"{standings.candidates} candidates",
            f"best so far: {speedup_line(standings.speedups()) or 'none'}",
        )
        return Group("", agents_table(agents), "", footer, *([str(self._meter)] if self._meter else []))


@contextlib.contextmanager
def show_progress(console: Console) -> Iterator[Progress]:
    progress = Progress(console)
    live = Live(progress, console=console, refresh_per_second=2, transient=True)
    with live if console.is_terminal else contextlib.nullcontext():
        yield progress
