"""Knob search: Optuna's TPE, backed by neighbours of the best setting and then by chance."""

import itertools
import math
import random
import warnings
from collections.abc import Iterator, Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from kernelarc.compiler.move import KnobValues
from kernelarc.problem.recipe import Knob, Knobs

_SMALL_SPACE = 32  # searched whole
_MODEL_DRAWS = 12
_RANDOM_DRAWS = 200

optuna.logging.set_verbosity(optuna.logging.WARNING)
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


def suggestions(values: KnobValues, trials: Sequence[tuple[Knobs, float]], rng: random.Random) -> Iterator[Knobs]:
    """Settings, most promising first. The caller skips those it has tried or cannot build."""
    trials = [(knobs, time) for knobs, time in trials if all(knobs.get(name) in values[name] for name in values)]
    best = (
        min(trials, key=lambda trial: trial[1])[0] if trials else {name: listed[0] for name, listed in values.items()}
    )
    neighbours = _neighbours(values, best, rng)
    if math.prod(map(len, values.values())) <= _SMALL_SPACE:
        yield from neighbours
        yield from every_setting(values)
        return
    for pair in itertools.zip_longest(_modelled(values, trials, rng), neighbours):
        yield from (knobs for knobs in pair if knobs is not None)
    for _ in range(_RANDOM_DRAWS):
        yield {name: rng.choice(listed) for name, listed in values.items()}


def every_setting(values: KnobValues) -> Iterator[Knobs]:
    return (dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values()))


def _is_ordered(listed: Sequence[Knob]) -> bool:
    return all(isinstance(item, int | float) for item in listed)


def _neighbours(values: KnobValues, centre: Knobs, rng: random.Random) -> list[Knobs]:
    found = []
    for name, listed in values.items():
        at = listed.index(centre[name])
        near = listed[max(at - 1, 0) : at + 2] if _is_ordered(listed) else listed
        found += [centre | {name: item} for item in near if item != centre[name]]
    rng.shuffle(found)
    return found


def axes_of(values: KnobValues) -> dict[str, BaseDistribution]:
    """Over the positions of each knob's values."""
    return {
        name: IntDistribution(0, len(listed) - 1)
        if _is_ordered(listed)
        else CategoricalDistribution(range(len(listed)))
        for name, listed in values.items()
    }


def _modelled(values: KnobValues, trials: Sequence[tuple[Knobs, float]], rng: random.Random) -> Iterator[Knobs]:
    """The study is rebuilt from the verdicts, so a resumed campaign proposes what an unbroken one would."""
    axes = axes_of(values)
    sampler = optuna.samplers.TPESampler(seed=rng.getrandbits(32), n_startup_trials=4, multivariate=True)
    study = optuna.create_study(sampler=sampler)
    for knobs, time in trials:
        positions = {name: listed.index(knobs[name]) for name, listed in values.items()}
        study.add_trial(optuna.trial.create_trial(params=positions, distributions=axes, value=time))
    for _ in range(_MODEL_DRAWS):
        yield {name: values[name][position] for name, position in study.ask(axes).params.items()}
