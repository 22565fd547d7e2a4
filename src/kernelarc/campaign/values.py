"""Option values as people type them."""

import re

from kernelarc.problem.errors import InputError
from kernelarc.store.names import UNLIMITED

_UNITS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_PART = r"(\d{1,9}(?:\.\d+)?|\.\d+)\s*(sec|min|[smh]|$)\s*"
_MAX_INDEX_DIGITS = 5


def parse_duration(text: str, option: str = "--budget") -> float:
    cleaned = text.strip().lower()
    if not re.fullmatch(f"(?:{_PART})+", cleaned):
        raise InputError(f"{option} is a time such as 90s, 5m or 1h30m, not {text!r}")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, cleaned))


def parse_bytes(text: str, option: str = "--max-extra-memory") -> int:
    if (cleaned := text.strip().lower()) == "none":
        return UNLIMITED
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?|\.\d+)\s*(?:([kmgt])(i?))?b?", cleaned)):
        raise InputError(f"{option} is a size such as 0, 512MB or 1.5GiB, or none; not {text!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def parse_indices(text: str) -> list[int]:
    indices: list[int] = []
    number = rf"\s*(\d{{1,{_MAX_INDEX_DIGITS}}})\s*"
    for part in text.split(","):
        match = re.fullmatch(f"{number}(?:-{number})?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"--workloads is a list such as 0,3,7 or 0-4, not {text!r}")
        indices += range(int(match[1]), int(match[2] or match[1]) + 1)
    return indices


def parse_price(text: str) -> tuple[float, float]:
    amount = r"\s*\$?(\d{1,6}(?:\.\d+)?|\.\d+)\s*"
    if not (match := re.fullmatch(f"{amount}[,/]{amount}", text)):
        raise InputError(f"--price is dollars for a million tokens in and out, such as 3,15; not {text!r}")
    return float(match[1]), float(match[2])
