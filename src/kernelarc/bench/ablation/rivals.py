"""Plain searches of the same space. Like the agents, they first try each move alone, with its priors."""

import math
import random
from collections.abc import Iterator
from typing import cast

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from kernelarc.agents.space import recipe_key
from kernelarc.agents.tuner import axes_of
from kernelarc.bench.ablation.replay import RecordedSpace, Run
from kernelarc.problem.recipe import Recipe

_NONE = "none"
_MOST_TRIALS = 5000
_MOST_FREE_IN_A_ROW = 10
_PENALTY = 10  # times the reference's time, for what is rejected or cannot be built


def _openings(space: RecordedSpace, seed: int, *, all_priors: bool = False) -> Iterator[Recipe]:
    rng = random.Random(seed)
    for rank in range(max(map(len, space.priors.values())) if all_priors else 1):
        alone = [{move: priors[rank]} for move, priors in space.priors.items() if rank < len(priors)]
        yield from filter(space.is_valid, rng.sample(alone, len(alone)))


def random_search(run: Run, seed: int) -> None:
    """Tries random recipes. Each slot is equally likely to be empty or to hold any one of its moves."""
    rng = random.Random(seed)
    space = run.space
    for recipe in _openings(space, seed):
        run.time(recipe)
    while len(run.tried) < len(space.seconds):
        recipe = _drawn(space, rng)
        if space.is_valid(recipe):
            run.time(recipe)


def _drawn(space: RecordedSpace, rng: random.Random) -> Recipe:
    choices = [rng.choice([_NONE, *slot]) for slot in space.recording.slots]
    moves = [move for move in choices if move != _NONE]
    return {move: {name: rng.choice(listed) for name, listed in space.knobs[move].items()} for move in moves}


def plain_optuna(run: Run, seed: int, *, all_priors: bool = False) -> None:
    """Runs Optuna's default TPE, one trial at a time. Repeats and invalid recipes cost it no candidate."""
    space = run.space
    rng = random.Random(seed)
    free = 0
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    for recipe in ({}, *_openings(space, seed, all_priors=all_priors)):
        study.enqueue_trial(_parameters(space, recipe))
    worst = _PENALTY * run.time({})
    for _ in range(_MOST_TRIALS):
        if free >= _MOST_FREE_IN_A_ROW:  # or it would stay at one recipe for ever
            study.enqueue_trial(_parameters(space, _drawn(space, rng)))
        trial = study.ask()
        recipe = _suggested(space, trial)
        free = 0 if space.is_valid(recipe) and recipe_key(recipe) not in run.tried else free + 1
        study.tell(trial, min(run.time(recipe) if space.is_valid(recipe) else math.inf, worst))


def _parameters(space: RecordedSpace, recipe: Recipe) -> dict[str, str | int]:
    slots = {slot[0]: next((move for move in slot if move in recipe), _NONE) for slot in space.recording.slots}
    knobs = {
        f"{move}.{name}": space.knobs[move][name].index(value)
        for move in recipe
        for name, value in recipe[move].items()
    }
    return {**slots, **knobs}


def _suggested(space: RecordedSpace, trial: optuna.Trial) -> Recipe:
    def position(name: str, axis: BaseDistribution) -> int:
        if isinstance(axis, IntDistribution):
            return trial.suggest_int(name, axis.low, axis.high)
        return cast(int, trial.suggest_categorical(name, cast(CategoricalDistribution, axis).choices))

    moves = [trial.suggest_categorical(slot[0], [_NONE, *slot]) for slot in space.recording.slots]
    return {
        move: {
            name: space.knobs[move][name][position(f"{move}.{name}", axis)]
            for name, axis in axes_of(space.knobs[move]).items()
        }
        for move in moves
        if move != _NONE
    }
