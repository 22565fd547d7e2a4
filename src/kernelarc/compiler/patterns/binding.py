"""Binds a kernel family to a whole reference by its signature: ranks, dtypes and the sizes that must agree.

That leaves open which of two like tensors is which, and whether the mathematics is the family's at all. So each way to
bind is one value of a knob, and the guard decides. For a ragged batch it does so first, on other lengths.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph

from kernelarc.compiler.frontend.trace import structured
from kernelarc.compiler.ir import Kernel
from kernelarc.compiler.move import KnobValues, Move, Phase
from kernelarc.compiler.program import Interface, Program, RaggedGuess
from kernelarc.device.target import Target
from kernelarc.problem.recipe import Knobs
from kernelarc.runtime.torch_compat.core import pytree

BINDING = "binding"
WHOLE = "the whole reference"
_MOST_GUESSES = 64
_MOST_SCALARS = 4
_QUICK_SECONDS = 0.5  # of a reference


class Reading(NamedTuple):
    """A convention that a signature does not show, or shows only as another order of axes."""

    name: str = ""
    options: Mapping[str, Any] = {}  # for the kernel
    swapped: Sequence[str] = ()  # the parameters and results whose axes 1 and 2 the reference has the other way round
    shows_in: str = ""  # the one result that it changes, if a reference may leave that out


class Guess(NamedTuple):
    places: dict[str, int | None]  # of each parameter, among the leaves of the reference's inputs
    results: tuple[int, ...]  # the kernel's, in the order of the reference's outputs
    reading: Reading

    def __str__(self) -> str:
        taken = " ".join("-" if place is None else str(place) for place in self.places.values())
        return f"{taken} -> {' '.join(map(str, self.results))} {self.reading.name}".strip()

    def turned(self, name: str, tensor: Any) -> Any:
        """From the reference's order of axes to the kernel's, or back."""
        return tensor.transpose(1, 2) if name in self.reading.swapped else tensor

    def arguments(self, leaves: Sequence[Any]) -> dict[str, Any]:
        return {name: None if at is None else self.turned(name, leaves[at]) for name, at in self.places.items()}


@dataclass(frozen=True, eq=False)
class Family:
    kernel: Kernel
    ranks: Mapping[str, int]  # of its parameters, in order; 0 is a float, and any may be left None
    results: Sequence[str]
    # From the parameters, on the meta device, to the results. Raises TypeError or ValueError if they do not fit.
    shapes: Callable[..., Sequence[Tensor]]
    readings: Sequence[Reading]
    knobs: Callable[[Target], KnobValues]
    priors: Callable[[Target], list[Knobs]]
    # From the knobs and parameters to the kernel's keyword arguments; None if it cannot run so on the target.
    options: Callable[[Knobs, dict[str, Any], Target], dict[str, Any] | None]
    # Of the guesses, those that are left after a look at the reference. It gets the interface of each shape.
    sift: Callable[[list[Guess], list[Interface], Target], list[Guess]] = lambda guesses, *_: guesses
    offsets: Sequence[str] = ()  # the parameters that divide a ragged batch. The last divides its list of pages


def _placements(ranks: Mapping[str, int], leaves: Sequence[Any]) -> Iterator[dict[str, int | None]]:
    """Every tensor must be taken. Other inputs may be sizes or switches, which the gate holds fixed."""
    given: dict[int, list[int | None]] = {rank: [] for rank in ranks.values()}
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) or (isinstance(leaf, float) and 0 in given):
            given.setdefault(leaf.ndim if isinstance(leaf, Tensor) else 0, []).append(place)
    groups = []
    for rank, places in given.items():
        names = [name for name in ranks if ranks[name] == rank]
        if len(places) > (_MOST_SCALARS if names and not rank else len(names)):
            return
        orders = dict.fromkeys(itertools.permutations(places + [None] * (len(names) - len(places)), len(names)))
        groups.append([dict(zip(names, order, strict=True)) for order in orders])
    for chosen in itertools.product(*groups):
        merged = functools.reduce(operator.or_, chosen)
        if all(place in merged.values() for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)):
            yield {name: merged[name] for name in ranks}


def _search(family: Family, interface: Interface) -> Iterator[Guess]:
    leaves = pytree.tree_leaves(interface.inputs)
    outputs = pytree.tree_leaves(interface.outputs)
    if not (0 < len(outputs) <= len(family.results) and all(isinstance(output, Tensor) for output in outputs)):
        return
    wanted = [(output.shape, output.dtype) for output in outputs]
    for places, reading in itertools.product(_placements(family.ranks, leaves), family.readings):
        guess = Guess(places, (), reading)
        try:
            made = list(map(guess.turned, family.results, family.shapes(**guess.arguments(leaves))))
        except (TypeError, ValueError):
            continue
        for results in itertools.permutations(range(len(made)), len(outputs)):
            shows = not reading.shows_in or family.results.index(reading.shows_in) in results
            if shows and [(made[result].shape, made[result].dtype) for result in results] == wanted:
                yield guess._replace(results=results)


def _guesses(family: Family, program: Program) -> dict[str, Guess]:
    if family not in program.findings:
        found = _search(family, program.interface) if program.interface and not program.updates_inputs else ()
        program.findings[family] = {str(guess): guess for guess in found}
    guesses: dict[str, Guess] = program.findings[family]
    return guesses


def _disorder(guess: Guess) -> int:
    places = [place for place in guess.places.values() if place is not None]
    return sum(a > b for order in (places, guess.results) for a, b in itertools.combinations(order, 2))


def _as_defined(family: Family, guess: Guess) -> RaggedGuess:
    def function(*inputs: Any) -> list[Tensor]:
        made = family.kernel.operator.definition(**guess.arguments(pytree.tree_leaves(inputs)), **guess.reading.options)
        return [guess.turned(family.results[index], made[index]) for index in guess.results]

    places = [guess.places[name] for name in family.offsets]
    return RaggedGuess(function, frozenset(place for place in places if place is not None), places[-1])


def _confirmed(family: Family, guesses: list[Guess], interfaces: list[Interface]) -> list[Guess]:
    """On one shape, since the hidden rounds cover the others: with several requests, quick, and with many pages."""

    def merit(interface: Interface) -> tuple[bool, float, int]:
        leaves = pytree.tree_leaves(interface.inputs)
        offsets = guesses[0].arguments(leaves)[family.offsets[-1]]
        integers = sum(leaf.numel() for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_floating_point())
        return len(offsets) > 2, -max(interface.seconds, _QUICK_SECONDS), integers

    verdicts = max(interfaces, key=merit).confirm([_as_defined(family, guess) for guess in guesses])
    return list(itertools.compress(guesses, verdicts))


def _bindings(family: Family, programs: Sequence[Program]) -> list[str]:
    """Those that fit the most shapes, since sizes may agree by chance on one. The usual order comes first."""
    if (key := (family, BINDING)) not in programs[0].findings:
        fitting = [_guesses(family, program) for program in programs]
        counts = {text: sum(text in guesses for guesses in fitting) for guesses in fitting for text in guesses}
        best = [text for text in counts if counts[text] == max(counts.values())]
        kept = []
        if bound := [program for program in programs if best and best[0] in _guesses(family, program)]:
            guesses = [guess for text, guess in _guesses(family, bound[0]).items() if text in best]
            interfaces = [program.interface for program in bound if program.interface]
            guesses = _confirmed(family, guesses, interfaces) if family.offsets else guesses
            kept = family.sift(sorted(guesses, key=_disorder), interfaces, bound[0].target)[:_MOST_GUESSES]
        programs[0].findings[key] = list(map(str, kept))
    bindings: list[str] = programs[0].findings[key]
    return bindings


def _bind(family: Family, program: Program, knobs: Knobs) -> bool:
    if not (guess := _guesses(family, program).get(str(knobs[BINDING]))) or not (interface := program.interface):
        return False
    paths, leaves = zip(*pytree.tree_flatten_with_path(interface.inputs)[0], strict=True)
    if (options := family.options(knobs, given := guess.arguments(leaves), program.target)) is None:
        return False
    program.graph = Graph()
    inputs = {}
    for name, place in guess.places.items():
        if place is not None:
            inputs[name] = program.graph.placeholder(name)
            inputs[name].meta = {"path": paths[place], "val": leaves[place]}

    def turned(name: str, node: Any) -> Any:
        return (
            program.permuted(node, [0, 2, 1, *range(3, node.meta["val"].ndim)])
            if name in guess.reading.swapped
            else node
        )

    made: Any = list(family.shapes(**given))
    arguments = [turned(name, inputs.get(name)) for name in guess.places]
    call = program.call(family.kernel, *arguments, like=made, **guess.reading.options, **options)
    results = [turned(family.results[index], program.call(operator.getitem, call, index)) for index in guess.results]
    program.graph.output(structured(interface.outputs, results))
    program.contiguous_outputs = tuple(output.is_contiguous() for output in pytree.tree_leaves(interface.outputs))
    return True


def bound_move(name: str, summary: str, family: Family, lossy: tuple[str, ...] = ()) -> Move:
    def priors(programs: Sequence[Program]) -> list[Knobs]:
        settings = family.priors(programs[0].target)
        return [{BINDING: binding} | knobs for knobs in settings for binding in _bindings(family, programs)]

    return Move(
        name,
        summary,
        functools.partial(_bind, family),
        slot=WHOLE,
        runs_on=lambda target: target.has_bf16_cores,
        knobs=lambda programs: {BINDING: _bindings(family, programs), **family.knobs(programs[0].target)},
        lossy=lossy,
        priors=priors,
        phase=Phase.WHOLE,
    )
