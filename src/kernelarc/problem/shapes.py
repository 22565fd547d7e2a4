"""What the guard's survey finds out about a problem's workloads, and the compiler works from."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kernelarc.runtime.torch_compat.core import pytree

_MANY_CALLS = 5000  # of operators: about a second under a dispatch mode


class Traits(NamedTuple):
    selects: bool = False  # a tiny change can make it choose otherwise
    last_quantisation: int | None = None  # counted in operator calls
    fragile: bool = False  # other float values could take it out of bounds
    coarsest: float = 0.0  # the largest epsilon among the 16-, 32- and 64-bit floats that it computes
    makes_indices: bool = False  # of any floats, also of those that no input affects
    looks_up: bool = False  # its integers may be indices or sizes, and not just numbers
    reads_floats: bool = False  # Python sees values that depend on them, and may branch or loop on those
    has_softmax: bool = False
    calls: int = 0

    @property
    def loops(self) -> bool:
        """Whether it calls so many operators, as a loop in Python does, that every run of it is slow."""
        return self.calls > _MANY_CALLS

    def allows_rerounding(self, device: torch.device) -> bool:
        """On a GPU, an index that noise takes out of bounds would end the judge."""
        return device.type != "cuda" or not (self.fragile or self.makes_indices)


class Large(NamedTuple):
    """A workload whose inputs exist once, in an arena that the judge and its runners share."""

    parts: int
    least: int  # elements of a tensor that is cut into parts
    output_bytes: int
    fits_float64: bool


@dataclass(frozen=True)
class Observation:
    inputs: list[Any]  # tensors are on the meta device
    outputs: Any  # likewise
    described: tuple[Any, ...]  # each input as a gate sees it
    varying: frozenset[int]  # the inputs that look different to a gate from one draw to the next
    destinations: list[tuple[str, list[int]]]  # dtype and shape of each output tensor
    updates_inputs: bool
    traits: Traits
    seconds: float  # of the reference, roughly and at most
    head_start: float
    moved_bytes: int
    arena_bytes: int
    peak_bytes: int  # of one run's outputs and temporaries on a GPU; 0 on a CPU
    large: Large | None
    flop: int
    dtype: torch.dtype
    bits: int | None = None  # 4 or 8, if it has FP4 or FP8 numbers; 19, if it convolves in TF32


@dataclass(frozen=True)
class Shape:
    """Timed workloads that a gate cannot tell apart, and that therefore share one choice."""

    label: str
    workloads: tuple[int, ...]
    signature: tuple[Any, ...]
    seen: Observation
    bucket: dict[str, tuple[int, int]]  # empty if it is one signature
    checked: tuple[int, ...]  # the check-only workloads within that bucket
    points: list[tuple[tuple[int, ...], Observation]]  # of the bucket: the timed sizes, and then the checked ones


def skeleton(tree: Any) -> Any:
    def hollow(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    return pytree.tree_map_only(torch.Tensor, hollow, tree)
