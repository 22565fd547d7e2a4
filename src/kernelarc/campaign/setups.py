"""Finds the campaign's record of this device and software, or measures a new one."""

import torch

from kernelarc.gpu import ceilings
from kernelarc.gpu.target import present_target
from kernelarc.guard.calls import Rejected
from kernelarc.guard.check import eager_entrant, unusable_reference
from kernelarc.guard.judge import Judge
from kernelarc.guard.lock import Cost
from kernelarc.store.folder import Store
from kernelarc.store.records import Setup, ShapeFacts, Strictness


def identity(judge: Judge) -> tuple[str, dict[str, str], str, Strictness]:
    return present_target(judge.device).name, judge.versions, judge.clock, judge.rules.precision


def find_setup(store: Store, judge: Judge) -> int | None:
    for number, setup in store.setups().items():
        same_shapes = [shape.workloads for shape in setup.shapes] == [shape.workloads for shape in judge.shapes]
        if (setup.device, setup.versions, setup.clock, setup.precision) == identity(judge) and same_shapes:
            judge.margin = setup.margin
            return number
    return None


def measure_setup(judge: Judge) -> Setup:
    try:
        margin = judge.calibrate(eager_entrant(judge.reference.problem))
    except Rejected as rejection:
        raise unusable_reference(rejection.failure) from rejection
    with judge.lock.turn(Cost(), timing=True), judge.all_threads():
        bandwidth = ceilings.bytes_per_second(judge.device)
        dtypes = {shape.seen.dtype for shape in judge.shapes if shape.seen.flop}
        rates = {dtype: ceilings.flop_per_second(judge.device, dtype) for dtype in dtypes}
    shapes = [
        ShapeFacts(
            label=shape.label,
            workloads=shape.workloads,
            floor=max(shape.seen.moved_bytes / bandwidth, shape.seen.flop / rates.get(shape.seen.dtype, torch.inf)),
        )
        for shape in judge.shapes
    ]
    device, versions, clock, precision = identity(judge)
    return Setup(
        device=device,
        versions=versions,
        clock=clock,
        precision=precision,
        shapes=tuple(shapes),
        margin=margin,
        bytes_per_second=bandwidth,
        flop_per_second={str(dtype).removeprefix("torch."): rate for dtype, rate in rates.items()},
    )
