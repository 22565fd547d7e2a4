"""`kernelarc.optimize_model`: a campaign on the graphs of each module that a run calls, and its result put back."""

import contextlib
import dataclasses
import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from kernelarc.api.integrations import generation_counts
from kernelarc.api.loading import is_reference
from kernelarc.api.model_budget import ModelBudget
from kernelarc.api.model_check import Checker, confirmed_loss, published_speedup
from kernelarc.api.package import export_package
from kernelarc.api.recording import Calls, Recording
from kernelarc.api.search import Result, read_settings, read_tolerance, search
from kernelarc.api.whole_run import WholeRun
from kernelarc.campaign.settings import Settings
from kernelarc.capture import sizes
from kernelarc.capture.arguments import device_of
from kernelarc.capture.capture import Capture
from kernelarc.problem.errors import InputError, one_line
from kernelarc.problem.model import Problem, Tolerance
from kernelarc.runtime.gradients import tensors_in
from kernelarc.runtime.kernel import Kernel
from kernelarc.runtime.package import install, uninstall
from kernelarc.runtime.tally import Tally

if TYPE_CHECKING:
    from kernelarc.api.integrations.transformers.stand_in import Generate

LEAST_SHARE = 0.05  # of the time in modules


@dataclasses.dataclass
class Spot:
    """A module that the run calls, or several alike, and what became of them."""

    names: list[str]
    share: float  # of the run's time, in their forward passes
    outcome: str
    result: Result | None = dataclasses.field(default=None, repr=False)
    kernels: list[Kernel] = dataclasses.field(default_factory=list, repr=False)  # those that are in the model

    def __str__(self) -> str:
        more = f" and {len(self.names) - 1} like it" if len(self.names) > 1 else ""
        return f"{self.share:4.0%}  {self.names[0] or 'the model'}{more}: {self.outcome}"


@dataclasses.dataclass(frozen=True)
class ModelResult:
    spots: list[Spot]  # by their share of the time
    speedup: float  # of the whole run
    generators: list["Generate"] = dataclasses.field(default_factory=list, repr=False)  # in the place of `generate`
    loops: dict[str, str] = dataclasses.field(default_factory=dict)  # what became of each `generate`, by its name

    @property
    def fallbacks(self) -> int:
        return sum(kernel.fallbacks for spot in self.spots for kernel in spot.kernels)

    def undo(self) -> None:
        uninstall(kernel.original for spot in self.spots for kernel in spot.kernels)
        for generator in self.generators:
            generator.uninstall()

    def apply(self) -> None:
        """After `undo`."""
        install(kernel for spot in self.spots for kernel in spot.kernels)
        for generator in self.generators:
            generator.install()

    def export(self, path: str | os.PathLike[str], *, force: bool = False) -> Path:
        """Writes an importable package that needs no KernelArc. See docs/production.md."""
        results = {
            name: spot.result.packaged for spot in self.spots if spot.result and spot.kernels for name in spot.names
        }
        return export_package(path, results, force=force)

    def __str__(self) -> str:
        loops = [f"      {name}(): {outcome}" for name, outcome in self.loops.items()]
        return "\n".join([*map(str, self.spots), *loops, f"The whole run is {self.speedup:.2f}x as fast."])


def optimize_model(
    model: torch.nn.Module,
    run: Callable[..., Any],
    *,
    budget: str | float = "10m",
    candidates: int | None = None,
    out: str | os.PathLike[str] | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    check: Callable[[Any, Any], Any] | None = None,
    precision: str = "tolerance",
    seed: int | None = None,
    dynamic: Mapping[str, tuple[int, int]] | None = None,
    axes: Mapping[str, Mapping[int, str]] | None = None,
    max_extra_memory: str | int | None = None,
    deterministic: bool = False,
) -> ModelResult:
    """Changes `model` in place, so that `run` is faster. See docs/production.md."""
    began = time.monotonic()
    if not (isinstance(model, torch.nn.Module) and callable(run)):
        raise InputError("optimize_model takes a module, and a function that runs it")
    methods = [vars(module).get(name) for module in model.modules() for name in ("forward", "generate")]
    if any(hasattr(type(method), "stands_in") for method in methods):
        raise InputError("the model is optimised already: undo that first")
    uninstall(model.modules())  # what is left in a copy of an optimised model
    settings = read_settings(budget, candidates, seed, precision, "wall", max_extra_memory, deterministic)
    tolerance = read_tolerance(atol, rtol)
    ranges = sizes.read_ranges({} if dynamic is None else dynamic)
    device = device_of([*model.parameters(), *model.buffers()])
    whole = WholeRun(model, run, device)
    try:
        first = whole()
        expected = whole()
    except Exception as error:
        raise InputError(f"`run` fails: {one_line(error)}") from error
    recording, generators = _recorded(model, whole)
    if not recording.calls:
        raise InputError("`run` calls no part of the model, or only parts whose `forward` something has replaced")
    checker = Checker(whole, expected, tolerance, check)
    if fault := checker.randomness(first):
        raise InputError(f"`run` does not repeat itself, so the model could not be checked: {fault}")
    campaigns = _Campaigns(model, recording, tolerance, ranges, axes, Path(out or "campaigns"))
    is_constrained = deterministic or max_extra_memory is not None
    model_budget = ModelBudget(settings, began, expected.seconds, device.type == "cpu")
    if not is_constrained and any(generator.recorded.taken for generator in generators):
        model_budget.keep_back_for_decoding()
    spots = list(campaigns.run(model_budget))
    del campaigns, recording  # they hold copies of the calls
    result = ModelResult(spots, 1.0, generators)
    try:
        for generator in generators:
            generator.install()
        kept: list[_Change] = [*_put_back(spots, whole, checker)]
        for generator in generators:
            kept += _try_loop(generator, is_constrained, result, whole, checker)
        return _published(result, kept, whole)
    except BaseException:
        result.undo()
        raise


def _recorded(model: torch.nn.Module, whole: WholeRun) -> tuple[Recording, list["Generate"]]:
    """Also returns a stand-in for each `generate` of Transformers that the run calls."""
    generators = []
    if "transformers.generation.utils" in sys.modules:  # it is optional, and slow to import
        from kernelarc.api.integrations.transformers.stand_in import stand_ins_for

        generators = stand_ins_for(model)
    with contextlib.ExitStack() as stack:
        for generator in generators:
            stack.enter_context(generator.recording())
        recording = whole.timed_part(lambda bare: Recording(model, bare, whole.device))
    return recording, [generator for generator in generators if generator.recorded.calls]


class _Campaigns:
    def __init__(
        self,
        model: torch.nn.Module,
        recording: Recording,
        tolerance: Tolerance,
        ranges: sizes.Ranges,
        axes: sizes.Axes | None,
        parent: Path,
    ) -> None:
        self._model = model
        self._recording = recording
        self._tolerance = tolerance
        self._ranges = ranges
        self._axes = axes
        self._parent = parent
        self._tally = Tally()

    def run(self, budget: ModelBudget) -> Iterator[Spot]:
        """The spots share what is left of the budget as they share the run's time."""
        spots = self._spots()
        least = LEAST_SHARE * sum(spot.share for spot in spots)
        for place, spot in enumerate(spots):
            if spot.share < least:
                spot.outcome = "left alone, as it takes little of the time"
            else:
                remaining = sum(later.share for later in spots[place:] if later.share >= least)
                self._search(spot, functools.partial(budget.for_campaign, spot.share / remaining))
            yield spot

    def _spots(self) -> list[Spot]:
        """Modules that look alike share a campaign. Their graphs' digests decide which of them its plans serve."""
        alike: dict[Any, Spot] = {}
        for name, calls in self._recording.calls.items():
            module = self._model.get_submodule(name)
            weights = tuple((own, weight.shape, weight.dtype) for own, weight in module.named_parameters())
            spot = alike.setdefault((type(module), weights), Spot([], 0.0, ""))
            spot.names.append(name)
            spot.share += calls.seconds / self._recording.seconds
        return sorted(alike.values(), key=lambda spot: -spot.share)

    def _search(self, spot: Spot, settings_after: Callable[[float], Settings]) -> None:
        """`settings_after` gives the campaign's settings, from the seconds that its trace took."""
        began = time.monotonic()
        modules = list(map(self._model.get_submodule, spot.names))
        calls = self._recording.calls[spot.names[0]]
        if calls.obstacle:
            spot.outcome = f"left alone, since {calls.obstacle}"
            return
        device = self._recording.device.type
        autocast = torch.autocast(device, calls.autocast, enabled=bool(calls.autocast))
        try:
            with tempfile.TemporaryDirectory() as scratch:
                with autocast, torch.set_grad_enabled(calls.is_grad_enabled):
                    capture = Capture(modules[0].forward, calls.examples, None)
                    problem = self._problem(capture, calls, Path(scratch))
                settings = settings_after(time.monotonic() - began)
                if not settings.budget:
                    raise InputError("the budget has run out")
                print(dataclasses.replace(spot, outcome=f"searching for {settings.budget:.0f} s"), file=sys.stderr)
                result = search(capture, problem, settings, None, self._parent)
        except _BadAxes:
            raise
        except InputError as cause:
            spot.outcome = f"left alone, since {cause}"
            return
        spot.result = result
        why = "nothing beat it" if result.candidates else "the budget was too short to judge a candidate"
        spot.outcome = f"left alone, as {why}"
        if not is_reference(result.source):
            plans = result.kernel.plans
            compiler = result.kernel.compiler
            spot.kernels = [Kernel(module, plans, capture.interface, self._tally, compiler) for module in modules]

    def _problem(self, capture: Capture, calls: Calls, scratch: Path) -> Problem:
        """Over the declared ranges where they fit this module, and otherwise over the sizes that were seen."""
        if self._axes is not None:
            try:
                samples = sizes.plan_samples(capture.examples, self._ranges, self._own_axes(capture), False)
                return capture.problem(scratch, self._tolerance, samples=samples, is_saved=True)
            except InputError as cause:
                raise _BadAxes(str(cause)) from cause
        if self._ranges:
            try:
                samples = sizes.plan_samples(capture.examples, self._ranges, None, is_generated=False)
                return capture.problem(scratch, self._tolerance, samples=samples, is_saved=True)
            except InputError as cause:
                print(
                    f"`dynamic` does not fit {capture.user.name}, so it keeps the sizes seen: {cause}", file=sys.stderr
                )
        samples = sizes.samples_as_seen(capture.examples) if calls.has_many_shapes else []
        return capture.problem(scratch, self._tolerance, samples=samples, is_saved=True)

    def _own_axes(self, capture: Capture) -> Any:
        """With several spots, `axes` may name the arguments of the others too."""
        if not isinstance(self._axes, Mapping) or len(self._recording.calls) == 1:
            return self._axes
        paths = {path for example in capture.examples for path in tensors_in(example)}
        return {path: named for path, named in self._axes.items() if path in paths} or None


class _BadAxes(InputError):
    """The user has named them, so they are not passed over as a guess would be."""


_Change: TypeAlias = "Kernel | Generate"  # of the second, the change is that it uses our loop


def _put_back(spots: list[Spot], whole: WholeRun, checker: Checker) -> list[Kernel]:
    """A spot stays only if the whole model is then still right, and no slower. Returns the kernels that stay."""
    kept: list[Kernel] = []
    for spot in (spot for spot in spots if spot.kernels):
        if fault := _objection(spot.kernels, kept, whole, checker):
            _undo(spot, fault)
            continue
        kept += spot.kernels
        assert spot.result
        spot.outcome = f"{spot.result.speedup['eager']:.2f}x eager"
        if any(kernel.fallbacks for kernel in spot.kernels):
            spot.outcome += ", but some calls have no plan"
    return kept


def _try_loop(
    generator: "Generate", is_constrained: bool, result: ModelResult, whole: WholeRun, checker: Checker
) -> list["Generate"]:
    """Our loop stays on the same terms as a spot. Returns the generator if the run then uses that loop."""
    recorded = generator.recorded
    kept: list[_Change] = [kernel for spot in result.spots for kernel in spot.kernels]
    kept += [other for other in result.generators if other.uses_loop]
    if is_constrained:
        outcome = "left alone, since kernelarc.decode is not held to `deterministic` or `max_extra_memory`"
    elif not recorded.suits_the_model:
        outcome = f"left alone, since {recorded.reason}"
    elif not recorded.taken:
        generator.uses_loop = True
        outcome = f"uses kernelarc.decode, but not in `run`, where {recorded.reason}"
    elif fault := _objection([generator], kept, whole, checker):
        generator.uses_loop = False
        outcome = f"undone, since with kernelarc.decode {fault}"
    else:
        outcome = "uses kernelarc.decode"
    result.loops[_name_of(generator)] = outcome
    return [generator] if generator.uses_loop and recorded.taken else []


def _name_of(generator: "Generate") -> str:
    return f"{generator.name}.generate".lstrip(".")


def _published(result: ModelResult, kept: list[_Change], whole: WholeRun) -> ModelResult:
    """Returns the result with the speed-up of all that has stayed."""
    speedup = published_speedup(functools.partial(_timed_pair, kept, whole)) if kept else 1.0
    if speedup < 1:  # so their gains, one by one, were noise
        fault = f"and the others the whole run is {speedup:.2f}x as fast"
        _switch(kept, is_on=False)
        for spot in (spot for spot in result.spots if spot.kernels):
            _undo(spot, fault)
        for generator in (generator for generator in result.generators if generator in kept):
            result.loops[_name_of(generator)] = f"undone, since with kernelarc.decode {fault}"
    kernels = [kernel for spot in result.spots for kernel in spot.kernels]
    for kernel in kernels:
        kernel.tally.clear()
    generators = []
    for generator in result.generators:
        generation_counts.forget(generator.model)
        if generator.uses_loop or any(kernel.original is generator.model for kernel in kernels):
            generators.append(generator)
        else:
            generator.uninstall()
    return dataclasses.replace(result, speedup=max(speedup, 1.0), generators=generators)


def _objection(new: Sequence[_Change], kept: Sequence[_Change], whole: WholeRun, checker: Checker) -> str | None:
    """Returns why the `new` changes must not join those that are `kept`, if there is a reason. Else they are in."""
    fault = _fault_with([*kept, *new], whole, checker)
    _switch(kept, is_on=True)
    if not fault and (gain := confirmed_loss(functools.partial(_timed_pair, new, whole))):
        fault = f"the whole run is {gain:.2f}x as fast"
    return fault


def _switch(changes: Sequence[_Change], is_on: bool) -> None:
    for change in changes:
        if not isinstance(change, Kernel):
            change.uses_loop = is_on
        elif is_on:
            install([change])
        else:
            uninstall([change.original])


def _fault_with(changes: Sequence[_Change], whole: WholeRun, checker: Checker) -> str | None:
    """The changes are left out of the model."""
    for _ in range(2):  # a first call and a later one may differ
        _switch(changes, is_on=True)
        try:
            found = whole()
        except Exception as error:
            return f"`run` fails: {one_line(error)}"
        finally:
            _switch(changes, is_on=False)
        if fault := checker.fault(found):
            return fault
    return None


def _undo(spot: Spot, fault: str) -> None:
    uninstall(kernel.original for kernel in spot.kernels)
    spot.kernels = []
    spot.outcome = f"undone, since with it {fault}"


def _timed_pair(changes: Sequence[_Change], whole: WholeRun) -> tuple[float, float]:
    """The run's time without the changes, and with them. They are left in."""
    _switch(changes, is_on=False)
    without = whole().seconds
    _switch(changes, is_on=True)
    return without, whole().seconds
