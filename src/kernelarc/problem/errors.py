"""Errors that end a command with one message."""


class InputError(Exception):
    """Something the user gave cannot be used. The message names the cause."""


class MachineError(Exception):
    """The machine failed, and no candidate is to blame."""


class NoRoom(MachineError):
    """The device's memory has run out."""


def one_line(error: BaseException, limit: int = 300) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}"[:limit] if lines else type(error).__name__
