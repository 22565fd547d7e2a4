"""A move: one named transformation, with knobs."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from kernelarc.compiler.program import Program
from kernelarc.device.target import Target
from kernelarc.problem.recipe import Knob, Knobs

KnobValues = Mapping[str, Sequence[Knob]]


def each_alone(values: KnobValues) -> list[Knobs]:
    """The first values, and then each other one in their midst."""
    usual = {name: listed[0] for name, listed in values.items()}
    return [usual, *(usual | {name: other} for name, listed in values.items() for other in listed[1:])]


class Phase(enum.Enum):
    """What a kernel family replaces, which decides when in a recipe it applies, and which sites it takes."""

    WHOLE = enum.auto()  # the reference, bound by its signature
    DECODING = enum.auto()  # one query's attention, with the write to its cache
    PREPARATION = enum.auto()  # calls, with simpler ones that other families and sites then find
    CONVOLUTION = enum.auto()
    ATTENTION = enum.auto()
    TRAINING = enum.auto()  # matmuls whose intermediate values a backward pass needs
    THIN_MATMUL = enum.auto()  # matmuls of few rows, with the norm before them
    FP32_MATMUL = enum.auto()
    MATMUL = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True)
class Move:
    name: str
    summary: str
    apply: Callable[[Program, Knobs], bool]  # False if it changed nothing
    slot: str = ""  # moves that rewrite the same calls share a slot, and a recipe holds one of them
    needs: str = ""  # the move whose kernels this one adjusts
    runs_on: Callable[[Target], bool] = lambda _: True
    knobs: Callable[[Sequence[Program]], KnobValues] = lambda _: {}
    lossy: tuple[str, ...] = ()  # knobs that give precision up at any value but their first
    priors: Callable[[Sequence[Program]], list[Knobs]] | None = None  # tried first; else each knob's first value
    phase: Phase = Phase.OTHER  # of a family
    strategy: str = "tile-size"  # the built-in one that tries a family, unless one lists it already

    def options(self, programs: Sequence[Program], strict: bool) -> tuple[KnobValues, list[Knobs]]:
        """Returns its knobs and priors for these programs. If `strict`, none of them gives precision up."""
        knobs = self.knobs(programs)
        priors = self.priors(programs) if self.priors else [{name: values[0] for name, values in knobs.items()}]
        if strict:
            knobs = {name: values[:1] if name in self.lossy else values for name, values in knobs.items()}
            priors = [prior for prior in priors if not self.loses_precision(prior, knobs)]
        return knobs, priors

    def loses_precision(self, knobs: Knobs, values: KnobValues) -> bool:
        return any(knobs[name] != values[name][0] for name in self.lossy if name in knobs)
