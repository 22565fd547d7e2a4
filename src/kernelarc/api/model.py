"""`kernelarc.optimize_model`: a campaign for each of a model's hot spots, and their results put back."""

import dataclasses
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from kernelarc.api.hot_spots import Group, Profile
from kernelarc.api.loading import is_reference
from kernelarc.api.model_check import Checker, confirmed_loss, published_speedup
from kernelarc.api.package import PackagedKernel, export_package
from kernelarc.api.recording import Recording
from kernelarc.api.search import Result, read_settings, read_tolerance, search
from kernelarc.api.whole_run import WholeRun
from kernelarc.campaign.settings import Settings
from kernelarc.capture import objects, sizes
from kernelarc.capture.capture import Capture, device_of
from kernelarc.problem.errors import InputError, one_line
from kernelarc.problem.model import Problem, Tolerance
from kernelarc.runtime.kernel import Kernel, Tally
from kernelarc.runtime.package import install, uninstall

LEAST_SHARE = 0.05  # of the time in submodules


@dataclasses.dataclass
class Spot:
    """Identical submodules, and what became of them."""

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

    @property
    def fallbacks(self) -> int:
        return sum(kernel.fallbacks for spot in self.spots for kernel in spot.kernels)

    def undo(self) -> None:
        uninstall(kernel.original for spot in self.spots for kernel in spot.kernels)

    def apply(self) -> None:
        """After `undo`."""
        install(kernel for spot in self.spots for kernel in spot.kernels)

    def export(self, path: str | os.PathLike[str], *, force: bool = False) -> Path:
        """Writes an importable package that needs no KernelArc. See docs/production.md."""
        kernels = [
            PackagedKernel(name, kernel, spot.result.source)
            for spot in self.spots
            if spot.result and spot.kernels
            for name, kernel in zip(spot.names, spot.kernels, strict=True)
        ]
        return export_package(path, kernels, force=force)

    def __str__(self) -> str:
        return "\n".join([*map(str, self.spots), f"The whole run is {self.speedup:.2f}x as fast."])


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
    max_extra_memory: str | int | None = None,
    deterministic: bool = False,
) -> ModelResult:
    """Changes `model` in place, so that `run` is faster. See docs/production.md."""
    if not (isinstance(model, torch.nn.Module) and callable(run)):
        raise InputError("optimize_model takes a module, and a function that runs it")
    if any(hasattr(type(vars(module).get("forward")), "stands_in") for module in model.modules()):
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
    profile = Profile(model, device, whole.timed_part)
    if not profile.shares:
        raise InputError("`run` calls no part of the model")
    checker = Checker(whole, expected, tolerance, check)
    if fault := checker.randomness(first):
        raise InputError(f"`run` does not repeat itself, so the model could not be checked: {fault}")
    campaigns = _Campaigns(model, whole, profile, tolerance, ranges, settings, Path(out or "campaigns"))
    spots = sorted(campaigns.run(profile.ranked(), settings.budget), key=lambda spot: -spot.share)
    result = ModelResult(spots, 1.0)
    try:
        return dataclasses.replace(result, speedup=_put_back(spots, whole, checker))
    except BaseException:
        result.undo()
        raise


class _Campaigns:
    def __init__(
        self,
        model: torch.nn.Module,
        whole: WholeRun,
        profile: Profile,
        tolerance: Tolerance,
        ranges: sizes.Ranges,
        settings: Settings,
        parent: Path,
    ) -> None:
        self._model = model
        self._whole = whole
        self._profile = profile
        self._parent = parent
        self._tolerance = tolerance
        self._ranges = ranges
        self._settings = settings
        self._tally = Tally()
        self._least = LEAST_SHARE * sum(group.share for group in profile.ranked())

    def run(self, groups: list[Group], seconds: float) -> Iterator[Spot]:
        """They share the `seconds` as they share the model's time."""
        worthy = sum(group.share for group in groups if group.share >= self._least)
        for group in groups:
            if group.share < self._least:
                yield Spot(*group, "left alone, as it takes little of the time")
                continue
            try:
                yield from self._search(group, seconds * group.share / worthy)
            except InputError as cause:
                parts = self._profile.parts_of(group)
                yield Spot(*group, f"{'optimised in parts' if parts else 'left alone'}, since {cause}")
                yield from self.run(parts, seconds * group.share / worthy)

    def _search(self, group: Group, seconds: float) -> list[Spot]:
        modules = [self._model.get_submodule(name) for name in group.names]
        device = self._profile.device
        if any("forward" in vars(module) for module in modules):
            raise InputError("something has replaced its `forward`")
        recording = self._whole.timed_part(lambda bare: Recording(modules, bare, device))
        with torch.autocast(device.type, recording.autocast, enabled=bool(recording.autocast)):
            capture = Capture(modules[0].forward, recording.examples, recording.trains)
        reaches = {name: recording.reaches(member) for member, name in enumerate(group.names)}
        reaches = {
            name: reach
            for name, reach in reaches.items()
            if _is_like(reach, capture.interface.objects) and self._profile.has_same_settings(group.names[0], name)
        }
        reaches[group.names[0]] = capture.interface.objects
        same = self._profile.group([name for name in group.names if name in reaches])
        own_seconds = seconds * same.share / group.share
        print(Spot(*same, f"searching for {own_seconds:.0f} s"), file=sys.stderr)
        with tempfile.TemporaryDirectory() as scratch:
            problem = self._problem(capture, recording.has_many_shapes, Path(scratch))
            del recording
            settings = dataclasses.replace(self._settings, budget=own_seconds)
            result = search(capture, problem, settings, None, self._parent)
        cause = "nothing beat it" if result.candidates else "its share of the search judged no candidate"
        spot = Spot(*same, f"left alone, as {cause}", result)
        for name in same.names if not is_reference(result.source) else ():
            interface = capture.interface._replace(objects=reaches[name], is_forward=True)
            spot.kernels.append(
                Kernel(self._model.get_submodule(name), result.kernel.plans, interface, None, self._tally, True)
            )
        others = [name for name in group.names if name not in reaches]
        return [spot, *self.run([self._profile.group(others)] if others else [], seconds - own_seconds)]

    def _problem(self, capture: Capture, has_many_shapes: bool, scratch: Path) -> Problem:
        """Over the declared ranges where they fit this layer, and otherwise over the sizes that were seen."""
        if self._ranges:
            try:
                samples = sizes.plan_samples(capture.examples, self._ranges, None, is_generated=False)
                return capture.problem(scratch, self._tolerance, samples=samples)
            except InputError as cause:
                print(f"`dynamic` does not fit this layer, so it keeps the sizes seen: {cause}", file=sys.stderr)
        samples = sizes.samples_as_seen(capture.examples) if has_many_shapes else []
        return capture.problem(scratch, self._tolerance, samples=samples)


def _is_like(reach: dict[str, Any] | None, first: dict[str, Any]) -> bool:
    def roles(found: dict[str, Any]) -> Any:
        return {name: [list(map(objects.role, paths)) for paths in both] for name, both in found.items()}

    return reach is not None and roles(reach) == roles(first)


def _put_back(spots: list[Spot], whole: WholeRun, checker: Checker) -> float:
    """A spot stays only if the whole model is then still right, and no slower. Gives the speed-up of all that stay."""
    kept: list[Kernel] = []
    for spot in (spot for spot in spots if spot.kernels):
        fault = _fault_with([*kept, *spot.kernels], whole, checker)
        install(kept)
        if not fault and (gain := confirmed_loss(functools.partial(_timed_pair, spot.kernels, whole))):
            fault = f"the whole run is {gain:.2f}x as fast"
        if fault:
            _undo(spot, fault)
            continue
        kept += spot.kernels
        assert spot.result
        spot.outcome = f"{spot.result.speedup['eager']:.2f}x eager"
        if any(kernel.fallbacks for kernel in spot.kernels):
            spot.outcome += ", but some calls have no plan"
    speedup = published_speedup(functools.partial(_timed_pair, kept, whole)) if kept else 1.0
    if speedup < 1:  # so their gains, one by one, were noise
        for spot in (spot for spot in spots if spot.kernels):
            _undo(spot, f"and the others the whole run is {speedup:.2f}x as fast")
    for kernel in kept:
        kernel.fallbacks = kernel.tally.fallbacks = 0
    return max(speedup, 1.0)


def _fault_with(kernels: list[Kernel], whole: WholeRun, checker: Checker) -> str | None:
    """The kernels are left out of the model."""
    for _ in range(2):  # a first call and a later one may differ
        install(kernels)
        try:
            found = whole()
        except Exception as error:
            return f"`run` fails: {one_line(error)}"
        finally:
            uninstall(kernel.original for kernel in kernels)
        if fault := checker.fault(found):
            return fault
    return None


def _undo(spot: Spot, fault: str) -> None:
    uninstall(kernel.original for kernel in spot.kernels)
    spot.kernels = []
    spot.outcome = f"undone, since with it {fault}"


def _timed_pair(kernels: list[Kernel], whole: WholeRun) -> tuple[float, float]:
    """The run's time without the kernels, and with them. They are left in."""
    uninstall(kernel.original for kernel in kernels)
    without = whole().seconds
    install(kernels)
    return without, whole().seconds
