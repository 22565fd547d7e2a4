"""A strategy: a named approach, kept as data. NAME.md is its playbook for authors, and NAME.toml its moves."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, PositiveInt

from kernelarc.agents.pipeline import family_moves
from kernelarc.agents.space import MOVES
from kernelarc.problem.errors import InputError
from kernelarc.problem.files import read_text, validate
from kernelarc.problem.model import Record
from kernelarc.store.records import MAX_LABEL

MAX_PLAYBOOK = 12_000
MAX_STRATEGIES = 64
_ARCHITECTURES = {"hopper": range(90, 100), "blackwell": range(100, 130)}
# Authors take them in this order, after the user's own: those that built-in agents cover least come first.
_ORDER = ("fusion", "reduction", "architecture-native", "instruction-level", "tile-size", "precision", "scheduling")


class Strategy(Record):
    model_config = ConfigDict(extra="forbid")

    name: str = Field(pattern=r"^[\w.-]{1,40}$")
    label: str = Field(min_length=1, max_length=MAX_LABEL)
    playbook: str = Field(default="", max_length=MAX_PLAYBOOK)
    moves: tuple[str, ...] = ()  # if it has any, a built-in agent searches them
    together: tuple[str, ...] = ()  # its first recipe holds all of these that apply
    patience: PositiveInt = 16  # attempts of that agent without a keep that make a plateau
    batch: PositiveInt = Field(default=2, le=64)  # attempts proposed at once, so that they compile side by side

    def playbook_for(self, capability: int) -> str:
        """Without the sections that are headed by another architecture's name."""
        sections = re.split(r"(?m)^(?=## )", self.playbook)
        headings = [section.partition("\n")[0].removeprefix("## ").strip().lower() for section in sections]
        kept = zip(sections, headings, strict=True)
        return "".join(text for text, name in kept if capability in _ARCHITECTURES.get(name, [capability])).strip()


def built_in_strategies() -> list[Strategy]:
    found = {strategy.name: strategy for strategy in read_strategies(Path(__file__).parent / "strategies", [])}
    listed = {move for strategy in found.values() for move in strategy.moves}
    for move in family_moves():
        if move.name not in listed:
            strategy = found.get(move.strategy) or Strategy(name=move.strategy, label=move.strategy)
            found[move.strategy] = strategy.model_copy(update={"moves": (*strategy.moves, move.name)})
    return sorted(found.values(), key=lambda strategy: (*_ORDER, strategy.name).index(strategy.name))


def with_built_in(own: Iterable[Strategy]) -> list[Strategy]:
    named = {strategy.name: strategy for strategy in own}
    return [*named.values(), *(strategy for strategy in built_in_strategies() if strategy.name not in named)]


def read_strategies(folder: Path, defaults: Iterable[Strategy]) -> list[Strategy]:
    """What a file leaves out comes from the default of its name."""
    paths = [path for path in sorted(folder.glob("[!.]*")) if path.suffix in (".md", ".toml") and path.stem != "README"]
    if not 0 < len({path.stem for path in paths}) <= MAX_STRATEGIES:
        raise InputError(f"{folder} must be a folder of 1 to {MAX_STRATEGIES} strategies, as NAME.md or NAME.toml")
    known = {strategy.name: strategy for strategy in defaults}
    found = {}
    for path in paths:
        name = "-".join(path.stem.split())
        before = known[name].model_dump() if name in known else {"label": name}
        strategy = validate(Strategy, before | _fields(path) | {"name": name}, str(path))
        for field in ("moves", "together"):
            if unknown := [move for move in getattr(strategy, field) if move not in MOVES]:
                raise InputError(f"{path}: field {field}: there is no {unknown[0]!r}; the moves are {', '.join(MOVES)}")
        known[name] = found[name] = strategy
    return list(found.values())


def _fields(path: Path) -> dict[str, Any]:
    text = read_text(path).strip()
    if path.suffix == ".toml":
        try:
            return tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not valid TOML: {error}") from error
    if not text:
        raise InputError(f"{path} is empty")
    title, _, rest = text.partition("\n")
    return {"label": title[2:].strip(), "playbook": rest.strip() or title} if title[:2] == "# " else {"playbook": text}
