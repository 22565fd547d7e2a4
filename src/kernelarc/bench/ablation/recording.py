"""The time of every recipe in a space, as a file."""

import functools
import itertools
from pathlib import Path

from kernelarc.agents.tuner import every_setting
from kernelarc.problem.model import Record
from kernelarc.problem.recipe import Knob, Knobs, Recipe

FOLDER = Path(__file__).parent / "recordings"


class Recording(Record):
    problem: str
    is_held_out: bool
    device: str
    versions: dict[str, str]
    clock: str
    margin: float
    slots: list[list[str]]  # a recipe holds at most one move of each
    knobs: dict[str, dict[str, list[Knob]]]
    priors: dict[str, list[Knobs]]
    # By position in `recipes`. None is a rejection, and a recipe that is missing cannot be built.
    microseconds: dict[int, float | None] = {}

    @functools.cached_property
    def recipes(self) -> list[Recipe]:
        """Lists every recipe in the space, starting with the reference."""
        choices: list[list[Recipe]] = [
            [{}, *({move: knobs} for move in slot for knobs in every_setting(self.knobs[move]))] for slot in self.slots
        ]
        return [{move: part[move] for part in parts for move in part} for parts in itertools.product(*choices)]


def shipped_recordings() -> list[Recording]:
    found = [Recording.model_validate_json(path.read_bytes()) for path in sorted(FOLDER.glob("*.json"))]
    return sorted(found, key=lambda recording: recording.is_held_out)
