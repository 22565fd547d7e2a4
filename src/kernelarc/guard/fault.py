"""What ends an evaluation early."""

from kernelarc.store.records import Status


class Fault(Exception):
    """The candidate's own doing."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status
        self.reason = reason


class Unstable(Exception):
    """The reference gives no answer on these values that another could be held to."""

    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(reason)
        self.output = output  # its path, if the others may still be compared


class Cancelled(Exception):
    """The judge was told to stop. Nothing is concluded about the candidate."""
