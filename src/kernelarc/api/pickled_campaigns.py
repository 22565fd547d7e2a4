"""Loads a campaign whose reference is a pickled function with weights, as those of formats 1 and 2 may be.

Its plans belong to that copy and to no graph, so they serve only the copy.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from kernelarc.runtime.interface import Interface, Whole
from kernelarc.runtime.kernel import Kernel, Runner
from kernelarc.runtime.plans import UNTUNED, Plans
from kernelarc.runtime.whole import WholeFunction


class PickledKernel(Kernel):
    def __init__(self, reference: ModuleType, weights: dict[str, torch.Tensor], plans: Plans, device: str) -> None:
        saved = reference.SAVED
        reference._weights.write(weights)
        constants = {name: repr(value) for name, value in saved["constants"].items()}
        whole = Whole("", saved["inputs"], constants, "", str(saved.get("autocast") or ""))
        interface = Interface(device, saved.get("flags", {}), saved.get("updates", True), saved.get("trains", False))
        super().__init__(saved["function"], plans, interface._replace(whole=whole))
        self._reference = reference

    def new_runner(self, function: Callable[..., Any]) -> Runner:
        runner = _PickledFunction(function, self.plans, self.interface, self.tally)
        runner.reference = self._reference
        return runner


class _PickledFunction(WholeFunction):
    reference: ModuleType  # has its own helpers for weights, objects and what is returned

    def change(self) -> str:
        return ""

    def run_plan(self, inputs: list[Any]) -> Any:
        saved = self.reference.SAVED
        reaches = getattr(self.reference, "_reach", {})
        named = dict(zip(saved["inputs"], inputs, strict=True))
        plain = [reaches[name].state(value) if name in reaches else value for name, value in named.items()]
        weights = self.reference._weights.read()
        returned = super().run_plan([*plain, weights] if weights else plain)
        if returned is UNTUNED:
            return returned
        if reaches:
            returned, *changes = returned
            for name, changed in zip(reaches, changes, strict=True):
                reaches[name].write(named[name], changed)
        return returned if saved["outline"] is None else self.reference.filled(saved["outline"], iter(returned))
