"""A strategy: a named approach, kept as data."""

import tomllib
from pathlib import Path

from pydantic import Field, PositiveInt

from kernelarc.moves.space import START
from kernelarc.problem.model import Record
from kernelarc.store.records import MAX_LABEL


class Strategy(Record):
    name: str
    label: str = Field(max_length=MAX_LABEL)
    moves: tuple[str, ...]
    patience: PositiveInt  # attempts without a keep that make a plateau
    batch: PositiveInt  # attempts proposed at once, so that they compile side by side


TUNE_START = Strategy(name="tuner", label="the knobs that your kernel declares", moves=(START,), patience=32, batch=2)


def built_in_strategies() -> list[Strategy]:
    paths = sorted((Path(__file__).parent / "strategies").glob("*.toml"))
    return [Strategy.model_validate(tomllib.loads(path.read_text(encoding="utf-8"))) for path in paths]
