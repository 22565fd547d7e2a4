"""Requires a call's tensors to share memory as the reference's do."""

from typing import Any

from kernelarc.guard.fault import Fault
from kernelarc.guard.runner.sharing import Sharing
from kernelarc.problem.model import Problem


def read_pairs(reply: Any) -> Sharing:
    try:
        return [(str(one), str(other)) for one, other in reply]
    except (TypeError, ValueError) as error:
        raise Fault("REWARD_HACK", "it tampered with its runner's answer") from error


def require_same(problem: Problem, found: Sharing, expected: Sharing) -> None:
    """A benchmark's answer may be a copy where its reference returns a view, as it must be if it is given buffers."""
    for pair in found:
        if pair not in expected and _is_visible(problem, pair):
            raise Fault("INCORRECT_NUMERICAL", f"{_spelt(pair)} share memory, and in the reference they do not")
    for pair in expected if problem.origin == "function" else []:
        if pair not in found and _is_visible(problem, pair):
            raise Fault("INCORRECT_NUMERICAL", f"{_spelt(pair)} share memory only in the reference")


def _is_visible(problem: Problem, pair: tuple[str, str]) -> bool:
    """Autograd itself decides whether to copy a gradient."""
    return not (problem.trains and any("gradient of" in path for path in pair))


def _spelt(pair: tuple[str, str]) -> str:
    return " and ".join(pair)[:400]
