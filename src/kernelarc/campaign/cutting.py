"""Cuts sites out of a problem's graphs, each as a campaign of its own, with the values that reach it in a real call."""

import collections
import functools
import hashlib
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch.fx import Node

from kernelarc.agents.space import Space
from kernelarc.campaign.site_standings import site_folder
from kernelarc.compiler import interpreter
from kernelarc.compiler.codegen.names import run_name
from kernelarc.compiler.codegen.site_reference import site_reference
from kernelarc.compiler.frontend.source_lines import noting_lines
from kernelarc.compiler.ir import operation, value
from kernelarc.compiler.program import Program
from kernelarc.compiler.sites.connected import connected_parts
from kernelarc.compiler.sites.places import Place, PlaceFinder, place_of
from kernelarc.compiler.sites.site import dtype_name
from kernelarc.device import ceilings
from kernelarc.device.target import present_target
from kernelarc.guard.survey import take_survey
from kernelarc.guard.timing import head_start
from kernelarc.guard.timing.flop import count_flop
from kernelarc.problem import examples
from kernelarc.problem.cache import writing_to
from kernelarc.problem.model import Input, Problem, Tolerance, Workload
from kernelarc.problem.reference import Reference, clone
from kernelarc.problem.structure import MAX_CALLS, Structure
from kernelarc.store.ownership import own_campaign
from kernelarc.store.records import SiteRecord

MAX_SIZES = 32  # of one site
MAX_BYTES = 2 << 30  # of its inputs, at all those sizes
_TIMED_CALLS = 3
_DESCRIPTION = (
    "This is one site of a larger graph. The comments quote the lines that it came from, and give the shapes of one "
    "workload. Its tensors are contiguous, and hold values of a real call. Any other parameters are sizes. A kernel "
    "that wins goes into the whole plan, and into the library, where later graphs try it at other sizes: so take "
    "sizes from the arguments, and raise an error for those that you do not support. A plan may replay it in a CUDA "
    "graph, so it must not wait for the device."
)


class Graph(NamedTuple):
    """One shape's program, with a way to get inputs for it."""

    program: Program
    inputs: Callable[[], Sequence[Any]]

    def inputs_at(self, places: Iterable[Place]) -> dict[Node, torch.Tensor]:
        wanted = list(dict.fromkeys(node for place in places for node in place.inputs))
        program = self.program.copy()
        copies = dict(zip(self.program.nodes, program.nodes, strict=True))
        program.output.args = ([copies[node] for node in wanted],)
        program.reshapes = ()
        program.prune()
        inputs = clone(self.inputs()) if program.state else self.inputs()
        with torch.no_grad():
            found = interpreter.run(program, *inputs)
        return {node: tensor.detach().contiguous() for node, tensor in zip(wanted, found, strict=True)}


class _TracedSpace(Space):
    def is_for_this_device(self, move: str) -> bool:
        return False


def graphs_of(problem: Problem, device: torch.device) -> list[Graph]:
    """Returns the programs that a campaign on it would have, but for those in which no kernel could be judged."""
    if problem.trains:
        return []
    reference = Reference(problem, device)
    survey = take_survey(reference)
    space = _TracedSpace(problem, noting_lines(reference.function), survey.shapes, survey.gated, present_target(device))
    return [
        Graph(program, functools.partial(survey.inputs.fresh, shape.workloads[0]))
        for program, shape in zip(space.programs, survey.shapes, strict=True)
        if program.graph is not None and not (program.is_bucketed or shape.seen.large)
    ]


def _eager_seconds(call: Callable[[], Any], device: torch.device) -> float:
    def once() -> float:
        if device.type == "cuda":
            return head_start.device_seconds(call)
        began = time.perf_counter()
        call()
        return time.perf_counter() - began

    return min(once() for _ in range(_TIMED_CALLS))


def _bytes_of(nodes: Iterable[Node]) -> int:
    return sum(value(node).nbytes for node in nodes)


def ranked_structures(graphs: Sequence[Graph], device: torch.device) -> list[Structure]:
    """Returns those of the connected parts, by how far their eager calls are above the roofline, in seconds."""
    bandwidth = ceilings.bytes_per_second(device)
    rate = functools.cache(functools.partial(ceilings.flop_per_second, device))
    excess: dict[Structure, float] = collections.defaultdict(float)
    for graph in graphs:
        parts = [
            place_of(calls, results) for calls, results in connected_parts(graph.program) if len(calls) <= MAX_CALLS
        ]
        counts = collections.Counter(place.key for place in parts)
        distinct = {place.key: place for place in reversed(parts)}.values()
        tensors = graph.inputs_at(distinct)
        for place in distinct:
            function = interpreter.replay(place.inputs, place.calls, place.results)
            call = functools.partial(function, *(tensors[node] for node in place.inputs))
            floor = _bytes_of([*place.inputs, *place.results]) / bandwidth
            dtype = value(place.results[-1]).dtype
            if dtype.is_floating_point and dtype.itemsize > 1 and (flop := count_flop(call)):
                floor = max(floor, flop / rate(dtype))
            excess[place.structure] += counts[place.key] * (_eager_seconds(call, device) - floor)
    return sorted(excess, key=lambda structure: -excess[structure])


def site_name(place: Place) -> str:
    return f"{run_name(list(filter(operation, place.calls)))}-{place.structure.key[:6]}"


class Sized(NamedTuple):
    """All places of one key, by the first of them."""

    graph: Graph
    place: Place
    places: int


class Cutter:
    def __init__(self, graphs: Sequence[Graph], parameters: Sequence[str], flags: Mapping[str, Any]) -> None:
        """`parameters` and `flags` are those of the graphs' reference."""
        self._finders = [(graph, PlaceFinder(graph.program)) for graph in graphs]
        self._parameters = parameters
        self._flags = dict(flags)

    def sizes(self, structure: Structure) -> list[Sized]:
        """Returns those at which the graphs hold it, within the limits. The heaviest come first."""
        found = [(graph, place) for graph, finder in self._finders for place in finder.find(structure)]
        counts = collections.Counter(place.key for _, place in found)
        distinct = {place.key: Sized(graph, place, counts[place.key]) for graph, place in reversed(found)}
        chosen = []
        room = MAX_BYTES
        for sized in sorted(distinct.values(), key=lambda one: -one.places * _bytes_of(one.place.inputs)):
            if 0 < (needed := _bytes_of(sized.place.inputs)) <= room:
                chosen.append(sized)
                room -= needed
        return chosen[:MAX_SIZES]

    def cut(self, structure: Structure, campaign: Path) -> SiteRecord | None:
        """Makes the site's campaign within that one, if the graphs hold the structure."""
        if not (sizes := self.sizes(structure)):
            return None
        name = site_name(sizes[0].place)
        with own_campaign(site_folder(campaign, name), lambda: None) as store:
            if not store.site():
                with writing_to(store.folder), tempfile.TemporaryDirectory(dir=store.folder) as scratch:
                    store.save_problem(self._problem(name, sizes, Path(scratch, "inputs.safetensors")))
                keys = tuple(sized.place.key for sized in sizes)
                counts = tuple(sized.places for sized in sizes)
                store.save_site(SiteRecord(name=name, structure=structure, keys=keys, counts=counts))
            return store.site()

    def _save_inputs(self, sizes: Sequence[Sized], path: Path) -> dict[Place, list[Any]]:
        """Returns the layouts of each one's arguments."""
        tensors: dict[str, torch.Tensor] = {}
        layouts = {}
        for graph, _ in self._finders:
            places = [sized.place for sized in sizes if sized.graph is graph]
            found = graph.inputs_at(places) if places else {}
            for place in places:
                arguments = [*map(found.__getitem__, place.inputs), *place.sizes]
                layouts[place] = [examples.lay_out(argument, tensors) for argument in arguments]
        safetensors.torch.save_file(tensors, path)
        return layouts

    def _problem(self, name: str, sizes: Sequence[Sized], path: Path) -> Problem:
        first = sizes[0]
        reference = site_reference(first.place, first.graph.program, self._parameters)
        layouts = self._save_inputs(sizes, path)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
        workloads = [
            Workload(
                id=place.key,
                label=_label_of(place),
                axes={},
                inputs=tuple(
                    Input(name=parameter, kind="example", digest=digest, layout=layout)
                    for parameter, layout in zip(reference.parameters, layouts[place], strict=True)
                ),
                tolerance=Tolerance(source="none"),  # errors that a tolerance allowed would add up over the layers
            )
            for _, place, _ in sizes
        ]
        return Problem(
            name=name,
            description=_DESCRIPTION,
            reference=reference.source,
            outputs={f"result_{at}": dtype_name(node) for at, node in enumerate(first.place.results)},
            workloads=tuple(workloads),
            origin="function",
            flags=self._flags,
            files={digest: path},
        )


def _label_of(place: Place) -> str:
    shapes = dict.fromkeys("x".join(map(str, value(node).shape)) or "()" for node in place.inputs)
    return ", ".join(list(shapes)[:3])
