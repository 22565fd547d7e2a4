"""What a plain and a watched run of the reference on each workload show: shapes, sizes and side effects."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelarc.guard import large_inputs
from kernelarc.guard.correctness import compare, reruns
from kernelarc.guard.correctness.inputs import Inputs
from kernelarc.guard.correctness.traits import Watch
from kernelarc.guard.fault import Fault
from kernelarc.guard.ipc import packing
from kernelarc.guard.timing import head_start
from kernelarc.guard.timing.flop import FlopTally, count_flop
from kernelarc.guard.timing.traffic import ReadTally, stored_bytes
from kernelarc.guard.verdict import LONG_SECONDS
from kernelarc.problem.errors import InputError
from kernelarc.problem.model import Workload
from kernelarc.problem.reference import Reference
from kernelarc.problem.shapes import Observation, Shape, Traits, skeleton
from kernelarc.runtime.dispatch import gate

_MATRIX_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Survey:
    inputs: Inputs
    observations: list[Observation]  # one a workload
    shapes: list[Shape]
    gated: list[int]  # the inputs that a gate looks at


class _Counting(Watch):
    def __init__(self, tally: FlopTally, reads: ReadTally, inputs: list[Any]) -> None:
        super().__init__(inputs)
        self._tally = tally
        self._reads = reads
        reads.watch(inputs)

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        self._tally.add(func, args, kwargs, result)
        self._reads.add(func, args, kwargs, result)
        return result


def take_survey(reference: Reference, *, sparing: bool = False) -> Survey:
    """`sparing` is as in `Rules`."""
    workloads = reference.problem.workloads
    for workload in workloads:
        _refuse_oversized(reference, workload)
    source = Inputs(reference)
    observations = [_observe(reference, source, index, sparing) for index in range(len(workloads))]
    varying = frozenset().union(*(seen.varying for seen in observations))
    gated = [index for index in range(len(reference.problem.input_names)) if index not in varying]
    groups: dict[tuple[Any, ...], list[int]] = {}
    for index, seen in enumerate(observations):
        if workloads[index].timed:
            groups.setdefault(tuple(seen.described[position] for position in gated), []).append(index)
    shapes = []
    for signature, members in groups.items():
        first = workloads[members[0]]
        checked = _within_bucket(workloads, workloads[members[0]])
        points = [
            (tuple(map(workloads[i].axes.__getitem__, first.span)), observations[i]) for i in (members[0], *checked)
        ]
        shapes.append(Shape(first.label, tuple(members), signature, points[0][1], first.span, checked, points))
    return Survey(source, observations, shapes, gated)


def is_slow_loop(seen: Observation) -> bool:
    return seen.traits.loops and seen.seconds > LONG_SECONDS


def _within_bucket(workloads: Sequence[Workload], timed: Workload) -> tuple[int, ...]:
    def kind(workload: Workload) -> Any:
        return workload.span, {name: size for name, size in workload.axes.items() if name not in workload.span}

    return tuple(
        index for index, one in enumerate(workloads) if one.span and not one.timed and kind(one) == kind(timed)
    )


def _refuse_oversized(reference: Reference, workload: Workload) -> None:
    if not large_inputs.can_be_shared(needed := reference.input_bytes(workload), reference.device):
        raise _no_room(reference, workload, needed, "two copies and a margin")


def _no_room(reference: Reference, workload: Workload, needed: int, copies: str) -> InputError:
    return InputError(
        f"the inputs of {workload.label} take {needed / 1e9:.1f} GB and the guard needs room for {copies}, "
        f"but {reference.device} has {large_inputs.device_memory(reference.device) / 1e9:.0f} GB"
        + ("; leave it out with --workloads" if len(reference.problem.workloads) > 1 else "")
    )


def _first_run(reference: Reference, workload: Workload, inputs: list[Any]) -> tuple[Any, bool, float]:
    """The outputs on the meta device, whether it updates its inputs, and its time."""
    is_copied = large_inputs.can_be_copied(size := packing.packed_size(inputs), reference.device)
    prints = []
    if not is_copied:
        reference.uncopied.append(workload)
        large_inputs.keep_large_blocks_whole()
        prints = list(map(large_inputs.fingerprint, packing.tensors(inputs)))
    began = _now(reference)
    outputs, after = reference.run(workload, inputs)
    seconds = _now(reference) - began
    is_same = (
        compare.same_trees(inputs, after)
        if is_copied
        else prints == list(map(large_inputs.fingerprint, packing.tensors(after)))
    )
    if (updates := bool(reference.problem.updates) or not is_same) and not is_copied:
        raise _no_room(reference, workload, size, "five copies of inputs that are updated in place")
    return skeleton(packing.settled(outputs)), updates, seconds


def _observe(reference: Reference, source: Inputs, index: int, sparing: bool) -> Observation:
    workload = reference.problem.workloads[index]
    inputs = source.fresh(index)
    again = source.fresh(index)
    described = tuple(map(gate.describe, inputs))
    varying = frozenset(index for index, value in enumerate(again) if gate.describe(value) != described[index])
    del again
    before = _reset_peak(reference.device)
    outputs, updates, seconds = _first_run(reference, workload, inputs)
    peak_bytes = _peak(reference.device) - before
    large = None
    if not updates and large_inputs.is_large(inputs, outputs, peak_bytes, reference.device, sparing=sparing):
        large = large_inputs.large(inputs, outputs, reference.device, whole=bool(reference.checker))
        reference.uncopied.append(workload)
        large_inputs.keep_large_blocks_whole()
    tally = FlopTally()
    reads = ReadTally()
    began = _now(reference)
    traits = reruns.watch(reference, workload, inputs, functools.partial(_Counting, tally, reads))
    seconds = min(seconds, _now(reference) - began)  # one warms libraries up, and the other is watched
    exported = large_inputs.part_of(large, 0).cut(outputs) if large else outputs
    try:
        named = packing.by_name(outputs, list(reference.problem.outputs))
    except Fault as fault:
        raise InputError(f"the reference does not match its definition: {fault}") from fault
    results = packing.tensors(named)
    floats = [tensor for tensor in packing.tensors(inputs) if tensor.dtype in _MATRIX_DTYPES]
    return Observation(
        inputs=skeleton(inputs),
        outputs=outputs,
        described=described,
        varying=varying,
        destinations=[(str(tensor.dtype).removeprefix("torch."), list(tensor.shape)) for tensor in results],
        updates_inputs=updates,
        traits=traits,
        seconds=seconds,
        head_start=_head_start(reference, workload, inputs, traits),
        moved_bytes=reads.bytes + sum(map(stored_bytes, results)),
        # Twice the outputs, so that a candidate with too wide a dtype is told that.
        arena_bytes=packing.packed_size(inputs) + 2 * packing.dense_size(exported) + (1 << 20),
        peak_bytes=peak_bytes,
        large=large,
        flop=tally.flop if traits.calls and tally.is_complete else _count_flop(reference, workload, inputs),
        dtype=max(floats, key=torch.numel).dtype if floats else torch.bfloat16,
        bits=tally.bits,
    )


def _reset_peak(device: torch.device) -> int:
    """Gives the bytes that are allocated now."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    return _peak(device)


def _peak(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0


def _now(reference: Reference) -> float:
    if reference.device.type == "cuda":
        torch.cuda.synchronize(reference.device)
    return time.perf_counter()


def _head_start(reference: Reference, workload: Workload, inputs: list[Any], traits: Traits) -> float:
    if reference.device.type != "cuda":
        return 0.0

    def reference_seconds() -> float:
        copies = reference.copies(workload, inputs)
        return head_start.device_seconds(functools.partial(reference.call, workload, copies))

    return head_start.in_the_search(traits, reference_seconds)


def _count_flop(reference: Reference, workload: Workload, inputs: list[Any]) -> int:
    try:
        return count_flop(functools.partial(reference.run, workload, inputs))
    except InputError:  # an operator that the counter cannot follow: the roofline is then bytes alone
        return 0
