"""Finds the campaign's record of this device and software, or measures a new one."""

from typing import Any

import torch

from kernelarc.device import ceilings
from kernelarc.device.facts import describe_device
from kernelarc.device.target import present_target
from kernelarc.guard.calls import Rejected
from kernelarc.guard.check import unusable_reference
from kernelarc.guard.ipc.packing import leaves
from kernelarc.guard.judge.evaluation import eager_submission
from kernelarc.guard.judge.judge import Judge
from kernelarc.guard.judge.profile import streaming_seconds
from kernelarc.guard.timing.lock import Cost
from kernelarc.problem.shapes import Observation
from kernelarc.store.folder import Store
from kernelarc.store.records import Setup, ShapeFacts, Strictness


def identity(judge: Judge) -> tuple[str, dict[str, str], str, Strictness]:
    return present_target(judge.device).name, judge.versions, judge.clock, judge.rules.precision


def find_setup(store: Store, judge: Judge) -> int | None:
    for number, setup in store.setups().items():
        same_shapes = [shape.workloads for shape in setup.shapes] == [shape.workloads for shape in judge.shapes]
        if (
            (setup.device, setup.versions, setup.clock, setup.precision) == identity(judge)
            and same_shapes
            and setup.constraints == judge.rules.constraints
        ):
            judge.margin = setup.margin
            return number
    return None


def measure_setup(judge: Judge) -> Setup:
    try:
        margin = judge.calibrate(eager_submission(judge.reference.problem))
    except Rejected as rejection:
        raise unusable_reference(rejection.failure) from rejection
    with judge.lock.turn(Cost(), timing=True), judge.all_threads():
        bandwidth = ceilings.bytes_per_second(judge.device)
        dtypes = {shape.seen.dtype for shape in judge.shapes if shape.seen.flop}
        rates = {dtype: ceilings.flop_per_second(judge.device, dtype) for dtype in dtypes}
        named_rates = {str(dtype).removeprefix("torch."): rate for dtype, rate in rates.items()}
        half_rate = 0.0
        if dtypes and judge.device.type == "cuda":
            half_rate = rates.get(torch.float16) or ceilings.flop_per_second(judge.device, torch.float16)
        if torch.float32 in dtypes and half_rate:  # convolutions use it
            named_rates["tfloat32"] = half_rate / 2
    capability = present_target(judge.device).capability

    def floor(seen: Observation) -> float:
        share = ceilings.share_of_16_bit_rate(capability, seen.dtype, seen.bits)
        return max(seen.moved_bytes / bandwidth, seen.flop / max(rates.get(seen.dtype, torch.inf), share * half_rate))

    shapes = [
        ShapeFacts(label=shape.label, workloads=shape.workloads, floor=floor(shape.seen)) for shape in judge.shapes
    ]
    device, versions, clock, precision = identity(judge)
    return Setup(
        device=device,
        versions=versions,
        clock=clock,
        precision=precision,
        shapes=tuple(shapes),
        margin=margin,
        constraints=judge.rules.constraints,
        bytes_per_second=bandwidth,
        flop_per_second=named_rates,
    )


def with_descriptions(setup: Setup, judge: Judge) -> Setup:
    """What briefs say of the device and the inputs. It bears on no verdict, so each run brings it up to date."""
    names = judge.reference.problem.input_names
    capability = present_target(judge.device).capability
    shapes = tuple(
        facts.model_copy(
            update={
                "inputs": _described(names, judge.shapes[index].seen.inputs),
                "streaming": facts.streaming or streaming_seconds(judge, index),
            }
        )
        for index, facts in enumerate(setup.shapes)
    )
    return setup.model_copy(update={"shapes": shapes, "capability": capability, "facts": describe_device(judge.device)})


def _described(names: list[str], inputs: list[Any]) -> str:
    def shown(value: Any) -> str:
        if not isinstance(value, torch.Tensor):
            return f"= {value!r:.40}"
        strides = "" if value.is_contiguous() else f" with strides {list(value.stride())}"
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"

    named = [leaf for name, value in zip(names, inputs, strict=True) for leaf in leaves(value, name).items()]
    return ", ".join(f"{path} {shown(value)}" for path, value in named)
