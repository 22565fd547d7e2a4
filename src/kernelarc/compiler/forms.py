"""One shape's reference as the programs that moves work on, and those as one plan."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.codegen.plan import Plan, joined, overlap_check, write_plan
from kernelarc.compiler.frontend import autograd, length, scalars, trace
from kernelarc.compiler.frontend.buckets import Bucket
from kernelarc.compiler.frontend.expert_loops.tracing import trace_with_loops
from kernelarc.compiler.frontend.segment_loops.tracing import trace_with_segments
from kernelarc.compiler.frontend.time_loops.tracing import trace_rolled
from kernelarc.compiler.ir import Kernel, Untraceable, is_tensor, value
from kernelarc.compiler.passes.vectorize import vectorize_loops
from kernelarc.compiler.program import Confirm, Interface, Program
from kernelarc.compiler.schedule.fixed_runs import seeing_the_size
from kernelarc.compiler.symbolic import GuardedSizes, SymbolicSizes, fix_sizes, guarded_sizes_of
from kernelarc.problem.errors import one_line
from kernelarc.problem.shapes import Shape
from kernelarc.runtime.torch_compat.core import pytree

Rewrite = Callable[[Program], set[str]]  # changes a program, and gives the moves that had an effect
_Tracer = Callable[[list[Any], SymbolicSizes | None], "Form"]  # from the reference's inputs
_FOR_ANY_SIZE = (
    "kernels.attention.blocked",
    "kernels.attention.decoding",
    "kernels.attention.fused",
    "kernels.gemm.backward",
    "kernels.gemm.hopper",
    "kernels.gemm.split",
    "kernels.moe.grouped_linear",
    "kernels.moe.expert_choice",
    "kernels.moe.weighted_sum",
    "kernels.thin.thin",
    "kernels.convolution.dense",  # these three for any number of samples
    "kernels.convolution.depthwise",
    "kernels.convolution.fp32.launch",
)


class Form:
    """One program, or a forward and a backward one. They may have symbolic sizes, and may update their inputs."""

    def __init__(self, *programs: Program, gradients: autograd.Gradients | None = None) -> None:
        self._traced = programs
        self._gradients = gradients
        self.programs = [program.copy() if program.sizes else program for program in programs]  # at the tuned sizes
        for program in self.programs:
            fix_sizes(program)

    def rewritten(self, rewrite: Rewrite) -> tuple[list[Program], set[str]]:
        copies = [program.copy() for program in self._traced]
        sizes = copies[0].sizes
        if sizes is None:
            return copies, set[str]().union(*map(rewrite, copies))
        try:
            with sizes.in_use():
                applied = set[str]().union(*map(rewrite, copies))
                for program in copies:
                    fix_sizes(program)
        except (Untraceable, TypeError):  # a move needs a size as a plain number, or as a key
            return [], set()
        if any(map(_needs_a_kernel_for_each_size, copies)):
            return [], set()
        return copies, applied

    def write(self, name: str, programs: Sequence[Program], parameters: Sequence[str]) -> Plan:
        if self._gradients is None:
            return (_reshaping_plan if programs[0].reshapes else write_plan)(name, programs[0], parameters)
        forward, backward = programs
        needs, kept, carry = self._gradients
        count = sum(node.op == "placeholder" for node in backward.nodes) - len(carry)
        later = [f"saved_{index}" for index in range(count)] + [f"cotangent_{index}" for index in carry]
        first = write_plan(f"{name}_forward", forward, parameters, checks_overlap=False)
        second = write_plan(f"{name}_backward", backward, later)
        listed = ", ".join(parameters)
        check = overlap_check(forward, parameters, f"untuned({listed})")
        step = f"{name}_step" if check else name
        both = f"{step} = differentiable({name}_forward, {name}_backward, needs={needs}, kept={kept}, carry={carry})"
        if check:
            both += "\n    ".join([f"\n\n\ndef {name}({listed}):", *check, f"return {step}({listed})"])
            both += f"\n\n\n{name}.gradients = {step}.gradients"
        return joined(first, second, Plan(both, {"runtime.dispatch.differentiable"}))

    def compiled_whole(self, name: str, parameters: Sequence[str], *, stock: bool) -> Plan:
        """By `torch.compile`."""
        whole = dataclasses.replace(self.programs[0], graph=None, compile_options={}, is_stock=stock)
        return write_plan(name, whole, parameters)

    def outline(self) -> str:
        """Its calls with their sizes, to compare with those of another trace."""
        nodes = [node for program in self._traced for node in program.nodes]
        shapes = [value(node).shape if is_tensor(node) else node.meta.get("val") for node in nodes]
        return repr([self._gradients, [(node.target, node.args, node.kwargs) for node in nodes], shapes])


def _reshaping_plan(name: str, program: Program, parameters: Sequence[str]) -> Plan:
    """It reshapes the caller's tensors after the rest of the plan, which a CUDA graph runs on copies."""
    listed = ", ".join(parameters)
    inputs = [parameters[path[0].idx] + pytree.keystr(path[1:]) for path, _, _ in program.reshapes]
    lines = [
        f"def {name}({listed}):",
        f"if overlap.touches_another([{', '.join(dict.fromkeys(inputs))}], [{listed}]):",
        f"    return reference.run({listed})",
        f"outputs = {name}_rest({listed})",
    ]
    for tensor, (_, operator, arguments) in zip(inputs, program.reshapes, strict=True):
        lines.append(f"{operator}({', '.join([tensor, *map(repr, arguments)])})")
    wrapper = Plan("\n    ".join([*lines, "return outputs"]), {"runtime.dispatch.overlap"})
    return joined(write_plan(f"{name}_rest", program, parameters), wrapper)


def is_for_one_size(node: Node) -> bool:
    is_cudnn = node.kwargs.get("backend") == "cudnn"
    return type(node.target) is Kernel and (node.target.module not in _FOR_ANY_SIZE or is_cudnn)


def _needs_a_kernel_for_each_size(program: Program) -> bool:
    return not seeing_the_size(program).isdisjoint(node for node in program.nodes if is_for_one_size(node))


def _traced_form(tracer: _Tracer, shape: Shape, bucket: Bucket | None, whole: Program) -> Form:
    """`whole` has no graph. It says what the programs have in common, and stands in if the trace fails."""
    guarded = guarded_sizes_of(shape.seen.inputs)
    whole.has_guards = guarded is not None
    whole.is_bucketed = whole.has_guards or (bucket is not None and not bucket.is_one_size)
    whole.fills_the_device = bool(shape.seen.large)
    try:
        if guarded:
            return _under_guards(tracer, shape.seen.inputs, guarded)
        return _over_a_bucket(tracer, bucket) if bucket and whole.is_bucketed else tracer(shape.seen.inputs, None)
    except Exception as error:  # moves that need no graph still apply
        whole.untraced_because = str(error) if isinstance(error, Untraceable) else one_line(error, 160)
        return Form(whole)


def _under_guards(tracer: _Tracer, inputs: list[Any], sizes: GuardedSizes) -> Form:
    with sizes.in_use():
        form = tracer(inputs, sizes)
    sizes.is_tracing = False
    return form


def _over_a_bucket(tracer: _Tracer, bucket: Bucket) -> Form:
    def traced_at(point: int) -> tuple[Form, SymbolicSizes]:
        inputs, sizes = bucket.symbolic_inputs(point)
        with sizes.in_use():
            return tracer(inputs, sizes), sizes

    form, sizes = traced_at(0)
    # An operator may have chosen by the size, as a slice does that is longer than some tensors and not others.
    if form.programs[0].graph is not None:
        for point in sizes.doubtful_points():
            if traced_at(point)[0].outline() != form.outline():
                raise Untraceable("its calls differ from size to size")
    return form


def _as_part_of(whole: Program, program: Program) -> Program:
    program.entry = whole.entry
    program.weight_parameters = () if program.is_backward else whole.weight_parameters
    program.is_bucketed = whole.is_bucketed
    program.has_guards = whole.has_guards
    program.fills_the_device = whole.fills_the_device
    return program


def _with_varying_floats(whole: Program, inputs: list[Any]) -> list[Any] | None:
    """Returns None if something other than a float changes from call to call."""
    if any(type(inputs[at]) is not float for at in whole.varying_inputs):
        return None
    return [scalars.Varying() if at in whole.varying_inputs else given for at, given in enumerate(inputs)]


def form_of(
    function: Callable[..., Any], shape: Shape, bucket: Bucket | None, common: Program, confirm: Confirm
) -> Form:
    """`common` has no graph, and says what holds for all of a problem's shapes."""
    seen = shape.seen
    whole = dataclasses.replace(common, updates_inputs=seen.updates_inputs, findings={})
    target = whole.target
    varying = whole.has_varying_inputs
    quantises = bool(seen.traits.last_quantisation)
    interface = Interface(function, seen.inputs, seen.outputs, quantises, seen.seconds, confirm)

    def tracer(inputs: list[Any], sizes: SymbolicSizes | None) -> Form:
        inputs = _with_varying_floats(whole, inputs) or inputs
        program = trace_rolled(function, inputs, target, updates=seen.updates_inputs, varying=varying, sizes=sizes)
        program.interface = None if sizes else interface
        return Form(_as_part_of(whole, program))

    return _traced_form(tracer, shape, bucket, whole)


def _input_bytes(seen: Interface) -> int:
    return sum(leaf.nbytes for leaf in pytree.tree_leaves(seen.inputs) if isinstance(leaf, torch.Tensor))


def _vectorized(whole: Program, seen: Interface) -> Form | None:
    program = trace.trace(
        seen.function,
        seen.inputs,
        whole.target,
        updates=whole.updates_inputs,
        varying=whole.has_varying_inputs,
        unrolls_long_loops=True,
    )
    is_short = vectorize_loops(program) and len(program.nodes) <= length.MAX_LOOP_NODES
    return Form(_as_part_of(whole, program)) if is_short else None


def with_loops_vectorized(forms: Sequence[Form]) -> list[Form]:
    """Gives a graph to each whose loop over slices is too long to unroll, if its turns can be joined."""
    found = list(forms)
    wholes = [form.programs[0] for form in forms]
    looping = {
        place: whole.interface for place, whole in enumerate(wholes) if whole.has_a_long_loop and whole.interface
    }
    for place in sorted(looping, key=lambda place: _input_bytes(looping[place])):
        if not (shorter := _vectorized(wholes[place], looping[place])):
            break  # such a trace takes seconds, and larger shapes would most likely fail too
        found[place] = shorter
    return found


def with_loops_joined(form: Form, confirm: Confirm) -> Form:
    """Gives a reference that does not trace a graph after all, if it only loops over experts or segments."""
    whole = form.programs[0]
    seen = whole.interface
    if whole.graph is not None or not (seen and whole.target.has_bf16_cores):
        return form
    if not (inputs := _with_varying_floats(whole, seen.inputs)):
        return form
    for tracer in (trace_with_loops, functools.partial(trace_with_segments, confirm=confirm)):
        program = tracer(seen.function, inputs, whole.target, updates=whole.updates_inputs)
        if program.graph is not None:
            return Form(_as_part_of(whole, program))
    return form


def training_form_of(function: Any, shape: Shape, bucket: Bucket | None, common: Program) -> Form:
    """`function` is the `run` of a reference that trains, and has its two steps as attributes."""
    whole = dataclasses.replace(common, updates_inputs=shape.seen.updates_inputs, entry="forward", findings={})
    target = whole.target

    def tracer(inputs: list[Any], sizes: SymbolicSizes | None) -> Form:
        if whole.has_varying_inputs:
            raise Untraceable("it trains, and its sizes vary")
        leaves = list(function.needing_gradients(*inputs[:-1]).values())
        forward, backward, gradients = autograd.split(function.forward, leaves, target, whole.updates_inputs, sizes)
        return Form(_as_part_of(whole, forward), _as_part_of(whole, backward), gradients=gradients)

    return _traced_form(tracer, shape, bucket, whole)
