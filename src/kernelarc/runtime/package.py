"""Kernels in the places of a model's `forward` methods. This is also all that an exported package offers."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from .built import fill_caches
from .interface import Interface
from .kernel import Kernel, is_stand_in
from .plans import Plans
from .tally import Tally

INTERFACE = "interface.json"


def install(kernels: Iterable[Kernel]) -> None:
    """Only `forward` changes, so a module keeps its class, its hooks and the keys of its `state_dict`."""
    for kernel in kernels:
        vars(kernel.original)["forward"] = kernel


def uninstall(modules: Iterable[Any]) -> None:
    for module in modules:
        if is_stand_in(vars(module).get("forward")):
            del vars(module)["forward"]


class Package:
    def __init__(self, folder: Path, results: Mapping[str, str]) -> None:
        """`results` has the subfolder for each submodule. An empty name means the function or module itself."""
        self._folder = folder
        self._results = results
        self._tally = Tally()
        self._loaded: dict[str, tuple[Plans, Interface]] = {}

    def apply(self, original: Any) -> Any:
        """Changes a module in place and returns it. For any other callable, returns what stands in for it."""
        if not isinstance(original, torch.nn.Module):
            if not callable(original) or list(self._results) != [""]:
                raise TypeError(f"apply takes what was optimised, not a {type(original).__name__}")
            return self._kernel("", original)
        modules = self._modules(original)
        for name, module in modules.items():
            if "forward" in vars(module) and not is_stand_in(module.forward):
                raise ValueError(f"something else has replaced `forward` of {name or 'the module'}")
        uninstall(modules.values())
        install([self._kernel(name, module) for name, module in modules.items()])
        return original

    def undo(self, module: torch.nn.Module) -> None:
        uninstall(self._modules(module).values())

    def fallbacks(self) -> int:
        """How many calls have gone to the original, wholly or in part."""
        return self._tally.fallbacks

    def _modules(self, model: torch.nn.Module) -> Mapping[str, torch.nn.Module]:
        try:
            return {name: model.get_submodule(name) for name in self._results}
        except AttributeError as error:
            raise ValueError(f"this is not the model that was optimised: {error}") from error

    def _kernel(self, name: str, original: Callable[..., Any]) -> Kernel:
        result = self._results[name]
        if result not in self._loaded:
            interface = Interface.from_json(json.loads((self._folder / result / INTERFACE).read_text("utf-8")))
            fill_caches(self._folder / result)
            entry = self._folder / result / "solution.py"  # there is none if nothing beat the original
            self._loaded[result] = (Plans(entry if entry.exists() else None), interface)
        return Kernel(original, *self._loaded[result], self._tally)
