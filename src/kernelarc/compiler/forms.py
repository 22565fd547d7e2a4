"""One shape's reference as the programs that moves work on, and those as one plan."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from kernelarc.compiler.codegen.plan import Plan, joined, write_plan
from kernelarc.compiler.frontend import autograd, trace
from kernelarc.compiler.frontend.buckets import Bucket
from kernelarc.compiler.frontend.formulas import NoFormula
from kernelarc.compiler.ir import Interface, Program, Untraceable
from kernelarc.device.target import Target
from kernelarc.problem.errors import one_line
from kernelarc.problem.shapes import Observation, Shape

Rewrite = Callable[[Program], set[str]]  # changes a program, and gives the moves that had an effect


class Form:
    """One program."""

    def __init__(self, *programs: Program) -> None:
        self.programs = list(programs)

    def rewritten(self, rewrite: Rewrite) -> tuple[list[Program], set[str]]:
        copies = [program.copy() for program in self.programs]
        return copies, set[str]().union(*map(rewrite, copies))

    def write(self, name: str, programs: Sequence[Program], parameters: Sequence[str]) -> Plan:
        return write_plan(name, programs[0], parameters)

    def compiled_whole(self, name: str, parameters: Sequence[str], *, stock: bool) -> Plan:
        """By `torch.compile`."""
        whole = dataclasses.replace(self.programs[0], graph=None, compile_options={}, is_stock=stock)
        return write_plan(name, whole, parameters)


class _BucketForm(Form):
    def __init__(self, bucket: Bucket, programs: Sequence[Program]) -> None:
        super().__init__(programs[0])
        self._bucket = bucket
        self._at_points = Form(*programs)

    def rewritten(self, rewrite: Rewrite) -> tuple[list[Program], set[str]]:
        programs, applied = self._at_points.rewritten(rewrite)
        try:
            merged = self._bucket.merged(programs)
        except NoFormula:
            return [], set()
        is_hoisted = any(node.meta.get("hoisted") for node in merged.nodes)
        effects = {"hoist_constants": is_hoisted, "cuda_graph": merged.captured, "branches": merged.captured}
        return [merged], {move for move in applied if effects.get(move, True)}


class _Training(Form):
    def __init__(self, both: autograd.ForwardBackward) -> None:
        super().__init__(both.forward, both.backward)
        self._passes = both

    def write(self, name: str, programs: Sequence[Program], parameters: Sequence[str]) -> Plan:
        _, _, needs, kept, carry = self._passes
        count = sum(node.op == "placeholder" for node in programs[1].nodes) - len(carry)
        later = [f"saved_{index}" for index in range(count)] + [f"cotangent_{index}" for index in carry]
        first = write_plan(f"{name}_forward", programs[0], parameters)
        second = write_plan(f"{name}_backward", programs[1], later)
        both = (
            f"{name} = differentiable(\n    {name}_forward,\n    {name}_backward,\n    needs={needs},\n"
            f"    kept={kept},\n    carry={carry},\n    otherwise=lambda *inputs: untuned(*inputs),\n)"
        )
        return joined(first, second, Plan(both, {"runtime.dispatch.differentiable"}))


def _program(function: Callable[..., Any], seen: Observation, target: Target, varying: bool) -> Program:
    program = trace.trace(function, seen.inputs, target, updates=seen.updates_inputs, varying=varying)
    program.interface = Interface(function, seen.inputs, seen.outputs, quantises=bool(seen.traits.last_quantisation))
    program.fills_the_device = bool(seen.large)
    return program


def form_of(function: Callable[..., Any], shape: Shape, bucket: Bucket | None, target: Target, varying: bool) -> Form:
    program = _program(function, shape.seen, target, varying)
    if not bucket or bucket.is_one_size:
        return Form(program)
    program.is_bucketed = True
    program.interface = None
    programs = [program]
    if not (cause := program.untraced_because or bucket.branch(function, target.device)):
        programs += [
            trace.trace(function, seen.inputs, target, updates=False, varying=False) for seen in bucket.seen[1:]
        ]
        for other in programs[1:]:
            other.updates_inputs = program.updates_inputs
        try:
            bucket.merged([one.copy() for one in programs])
        except NoFormula as error:
            cause = f"its calls differ from size to size: {error}"
    return _BucketForm(
        bucket, [dataclasses.replace(program, graph=None, untraced_because=cause)] if cause else programs
    )


def training_form_of(function: Any, shape: Shape, bucket: Bucket | None, target: Target, varying: bool) -> Form:
    """`function` is the `run` of a reference that trains, and has its two steps as attributes."""
    whole = Program(target, None, updates_inputs=shape.seen.updates_inputs, has_varying_inputs=varying, entry="forward")
    if bucket and not bucket.is_one_size:
        whole.is_bucketed = True
        whole.untraced_because = "it trains over a range of sizes"
        return _BucketForm(bucket, [whole])
    try:
        if varying or shape.seen.updates_inputs:
            raise Untraceable("it trains, and " + ("its sizes vary" if varying else "updates a tensor in place"))
        inputs = list(function.needing_gradients(*shape.seen.inputs[:-1]).values())
        both = autograd.split(function.forward, inputs, target)
    except Exception as error:  # moves that need no graph still apply
        whole.untraced_because = str(error) if isinstance(error, Untraceable) else one_line(error, 160)
        return Form(whole)
    for one_pass in both[:2]:
        one_pass.entry = "forward"
        one_pass.fills_the_device = bool(shape.seen.large)
    return _Training(both)
