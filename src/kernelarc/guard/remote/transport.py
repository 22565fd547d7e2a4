"""How a campaign reaches a judge in another process."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol


class Lost(Exception):
    """The judge can do no more, and nothing is concluded about its candidates. The message says why."""


class Transport(Protocol):
    name: str  # for the log, and in the evidence
    sharers: int  # judges that compile on the same CPUs, this one included
    is_here: bool  # those are this machine's

    def call(self, method: str, *arguments: Any) -> Any:
        """A method of its `JudgeServer`, from any number of threads. Raises Lost, or Cancelled."""

    def deliver(self, files: Mapping[str, Path]) -> dict[str, Path]:
        """Where a problem's data files are for this judge."""

    def close(self) -> None: ...
