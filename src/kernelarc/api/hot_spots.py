"""Where a model's time goes, and which of its submodules to optimise."""

import collections
import contextlib
import functools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from kernelarc.runtime.state import State
from kernelarc.runtime.structure import structure_of

_RUNS = 3  # the quickest counts


class Group(NamedTuple):
    """Submodules of one class with weights of the same shapes, in the order in which they are first called."""

    names: list[str]
    share: float  # of the whole run's time


def _clock(device: torch.device) -> Callable[[], Any]:
    """On a GPU, the time between two events counts both its work and its waiting for the host."""

    def event() -> torch.cuda.Event:
        (made := torch.cuda.Event(enable_timing=True)).record(torch.cuda.current_stream(device))
        return made

    return event if device.type == "cuda" else time.perf_counter


def _seconds(start: Any, end: Any) -> float:
    if isinstance(end, float):
        return float(end - start)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def _likeness(module: Module) -> Any:
    tensors = (*module.named_parameters(), *module.named_buffers())
    return type(module), tuple((name, tensor.shape, tensor.dtype) for name, tensor in tensors)


def _is_inside(name: str, outer: str) -> bool:
    return name != outer and (not outer or name.startswith(f"{outer}."))


class Profile:
    def __init__(self, model: Module, device: torch.device, run: Callable[[Callable[[Any], Any]], Any]) -> None:
        """`run` passes the bare run to what it is given. A module's time is that of its forward passes."""
        self._modules = dict(model.named_modules())
        self.device = device
        runs: list[tuple[float, dict[str, float]]] = [run(self._timed) for _ in range(_RUNS)]
        whole, seconds = min(runs, key=lambda found: found[0])
        self.shares = {name: taken / whole for name, taken in seconds.items()}
        self._likenesses = {name: _likeness(self._modules[name]) for name in self.shares}
        blocks = [name for name in self.shares if next(self._modules[name].children(), None)]
        counts = collections.Counter(self._likenesses[name] for name in blocks)
        self._repeated = {name for name in blocks if counts[self._likenesses[name]] > 1}

    def _timed(self, run: Callable[[], Any]) -> tuple[float, dict[str, float]]:
        now = _clock(self.device)
        starts = collections.defaultdict[str, list[Any]](list)
        ends = collections.defaultdict[str, list[Any]](list)

        def note(times: dict[str, list[Any]], name: str, *_: Any) -> None:
            times[name].append(now())

        with contextlib.ExitStack() as hooks:
            for name, module in self._modules.items():
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(note, starts, name)))
                hooks.enter_context(module.register_forward_hook(functools.partial(note, ends, name), always_call=True))
            began = now()
            run()
            whole = _seconds(began, now())
        return whole, {name: sum(map(_seconds, starts[name], ends[name])) for name in starts}

    def _called_within(self, outer: str) -> Iterator[str]:
        """Looks through a list of layers, which is never called itself."""
        for key, _ in self._modules[outer].named_children():
            if (name := f"{outer}.{key}".lstrip(".")) in self._modules:
                yield from [name] if name in self.shares else self._called_within(name)

    def _spots(self, name: str) -> list[str]:
        """The largest parts that hold no repeated layer, and the outermost layers that are repeated."""
        holds_layers = any(_is_inside(other, name) for other in self._repeated)
        if name in self._repeated or (name in self.shares and not holds_layers):
            return [name]
        return [spot for inner in self._called_within(name) for spot in self._spots(inner)]

    def has_same_settings(self, first: str, other: str) -> bool:
        """But for their numbers in the model. Another setting, such as a window, may matter only at other sizes."""
        mine, theirs = (structure_of(self._modules[name], State(self._modules[name])) for name in (first, other))
        steps = {int(b) - int(a) for a, b in zip(*(re.findall(r"\d+", name) for name in (first, other)), strict=False)}
        differing = [
            (mine.get(key, ""), theirs.get(key, "")) for key in mine | theirs if mine.get(key) != theirs.get(key)
        ]
        return all(a.isdecimal() and b.isdecimal() and int(b) - int(a) in steps for a, b in differing)

    def group(self, names: Sequence[str]) -> Group:
        return Group(list(names), sum(self.shares[name] for name in names))

    def _grouped(self, names: Sequence[str]) -> list[Group]:
        alike = collections.defaultdict[Any, list[str]](list)
        for name in filter(set(names).__contains__, self.shares):
            alike[self._likenesses[name]].append(name)
        return sorted(map(self.group, alike.values()), key=lambda group: -group.share)

    def ranked(self) -> list[Group]:
        return self._grouped(self._spots(""))

    def parts_of(self, group: Group) -> list[Group]:
        """For a group that cannot be optimised whole."""
        return self._grouped([inner for name in group.names for inner in self._called_within(name)])
