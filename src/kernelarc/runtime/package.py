"""Kernels in the places of a model's submodules. This is also all that an exported package offers."""

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .kernel import Interface, Kernel, Tally
from .plans import Plans
from .state import is_stand_in


class Site(NamedTuple):
    """One submodule, or with an empty name the function or module itself."""

    name: str
    plans: str  # the folder of its result; empty if nothing beat the original
    interface: Callable[[], Interface]  # it may name classes that must first be imported
    structure: dict[str, str]


def named(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def install(kernels: Iterable[Kernel]) -> None:
    """Only `forward` changes, so a module keeps its class, its hooks and the keys of its `state_dict`."""
    for kernel in kernels:
        vars(kernel.original)["forward"] = kernel


def uninstall(modules: Iterable[Any]) -> None:
    for module in modules:
        if is_stand_in(vars(module).get("forward")):
            del vars(module)["forward"]


class Package:
    def __init__(self, folder: Path, sites: Sequence[Site]) -> None:
        self._folder = folder
        self._sites = sites
        self._tally = Tally()
        self._plans: dict[str, Plans] = {}

    def apply(self, original: Any) -> Any:
        """Changes a module in place and returns it. For any other callable, returns what stands in for it."""
        if not isinstance(original, torch.nn.Module):
            if not callable(original) or [site.name for site in self._sites] != [""]:
                raise TypeError(f"apply takes what was optimised, not a {type(original).__name__}")
            return self._kernel(self._sites[0], original)
        modules = self._modules(original)
        for name, module in modules.items():
            if "forward" in vars(module) and not is_stand_in(module.forward):
                raise ValueError(f"something else has replaced `forward` of {name or 'the module'}")
        uninstall(modules.values())
        install([self._kernel(site, modules[site.name]) for site in self._sites])
        return original

    def undo(self, module: torch.nn.Module) -> None:
        uninstall(self._modules(module).values())

    def fallbacks(self) -> int:
        """How many calls have gone to the original."""
        return self._tally.fallbacks

    def _modules(self, model: torch.nn.Module) -> Mapping[str, torch.nn.Module]:
        try:
            return {site.name: model.get_submodule(site.name) for site in self._sites}
        except AttributeError as error:
            raise ValueError(f"this is not the model that was optimised: {error}") from error

    def _kernel(self, site: Site, original: Callable[..., Any]) -> Kernel:
        if site.plans not in self._plans:
            self._plans[site.plans] = Plans(self._folder / site.plans / "solution.py" if site.plans else None)
        is_module = isinstance(original, torch.nn.Module)
        return Kernel(original, self._plans[site.plans], site.interface(), site.structure, self._tally, is_module)
