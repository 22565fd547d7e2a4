"""What Dynamo gets for a graph: a callable that sends each call to a route, and counts it."""

import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from kernelarc.api.backend import known_plans, pieces, subjects
from kernelarc.api.backend.counters import with_counters_outside
from kernelarc.api.backend.options import Options, read_options
from kernelarc.api.backend.overlaps import Overlaps
from kernelarc.api.backend.recompile_limit import counter_for, make_room_for_graphs
from kernelarc.api.backend.routes import (
    DEFAULT,
    EAGER,
    INDUCTOR,
    RANDOM,
    Choice,
    Code,
    Route,
    eager_route,
    inductor_route,
    route_without_inductor,
)
from kernelarc.api.backend.training.deferred import computed
from kernelarc.api.backend.training.fused_loss import fuse_loss
from kernelarc.api.backend.training.moves import apply_moves
from kernelarc.api.backend.training.passes import Passes
from kernelarc.api.backend.training.step_plans import StepChoice
from kernelarc.api.backend.unused_outputs import UnusedOutputs, guard_singular_outputs
from kernelarc.capture.graph import DynamoGraph, GraphCall
from kernelarc.problem.errors import InputError, one_line
from kernelarc.runtime.dispatch.copies import Results
from kernelarc.runtime.dispatch.tree import tensors_in
from kernelarc.runtime.flags import readings
from kernelarc.runtime.graphs import draws_random_numbers, unused_draws
from kernelarc.runtime.guards import add_missing_guards
from kernelarc.runtime.inductor.passes import AfterPatterns
from kernelarc.runtime.retained_gradients import Feeders, feeders_of, refuse_partial_gradients
from kernelarc.runtime.torch_compat import dynamo
from kernelarc.runtime.torch_compat.checkpoints import is_reentrant_recomputation
from kernelarc.runtime.torch_compat.core import StopRecomputation, is_transformed
from kernelarc.runtime.torch_compat.inductor import compile_lock
from kernelarc.runtime.torch_compat.launchers import skip_autotuners

_TRANSFORMED = "it was called with a tangent, or under torch.func"
_OVERLAPPING = "an input that it updates overlaps another"
_CAPTURING = "its first call came while a CUDA graph was being captured"
_MOST_KINDS = 1 << 12  # of call that a graph remembers
_MOST_OPEN_PLANS = 8  # of one graph, whose guards differ. Then Inductor takes the other sizes
_MOST_FIXED_PLANS = 16  # of a graph that compiles only at fixed sizes. Then the other sizes run eagerly
_COUNTING = threading.Lock()


def compile_graph(module: GraphModule, inputs: Sequence[Any], mode: str | None, options: Any) -> Callable[..., Any]:
    try:
        chosen = read_options(mode, options)
    except InputError as error:
        return functools.partial(_refuse, str(error))  # Dynamo would bury the message in a page of its own
    subject = subjects.running_subject()
    with dynamo.steady_floats_fixed(module, subject.first_floats):
        add_missing_guards()
        origin = dynamo.origin_of(module)
        misses = counter_for(origin.code)  # which lives only while it is held
        misses.add_graph()
        if why := pieces.split_because(module, inputs):
            return _in_pieces(module, chosen, origin._replace(graph_break=why), subject)

        def compile_part(part: GraphModule, given: Sequence[Any]) -> Code:
            return _compiled(part, given, chosen, origin, subject)

        draws = _take_out_unused_draws(module)
        call = with_counters_outside(module, inputs, compile_part)
        return functools.partial(_after_draws, draws, call) if draws else call


def _compiled(
    module: GraphModule, inputs: Sequence[Any], options: Options, origin: dynamo.Origin, subject: subjects.Subject
) -> Code:
    """A graph that cannot be analysed runs eagerly: even Inductor's route needs to know what it updates."""
    add_logits = None
    try:
        add_logits = fuse_loss(module, options.fused_loss)
        moves = apply_moves(module)
        graph = CompiledGraph(module, inputs, options, origin, subject)
        graph.early_moves = moves
        graph.has_fused_loss = add_logits is not None
        code: Code = graph.call_as_a_bucket if graph.graph.is_bucket else graph.call
    except dynamo.SIGNALS:
        raise
    except Exception as error:
        code = _eagerly(module, origin, subject, f"it could not be analysed ({one_line(error)})")
    return add_logits(code) if add_logits else code


def _eagerly(module: GraphModule, origin: dynamo.Origin, subject: subjects.Subject, cause: str) -> Code:
    _warn(subject.name_for(origin.code), "eagerly", cause)
    misses = counter_for(origin.code)
    dynamo.make_checkpoints_eager(module)

    def call(*inputs: Any) -> Any:
        misses.note_a_run()
        outputs = module.forward(*inputs)
        subject.count_without_graph(cause)
        return outputs

    return call


def _warn(name: str, taker: str, cause: str) -> None:
    message = f"KernelArc runs a graph of {name} {taker}: {cause}. `kernelarc.explain` counts such calls"
    warnings.warn(message, stacklevel=3)


def _take_out_unused_draws(module: GraphModule) -> list[Callable[[], Any]]:
    """A graph that draws random numbers could have no plan."""
    draws: list[Any] = unused_draws(list(module.graph.nodes))
    calls: list[Callable[[], Any]] = [functools.partial(node.target, *node.args, **node.kwargs) for node in draws]
    for node in draws:
        module.graph.erase_node(node)
    if draws:
        module.recompile()
    return calls


def _after_draws(draws: Sequence[Callable[[], Any]], code: Code, *inputs: Any) -> Any:
    for draw in draws:
        draw()
    return code(*inputs)


def _in_pieces(module: GraphModule, options: Options, origin: dynamo.Origin, subject: subjects.Subject) -> Code:
    misses = counter_for(origin.code)

    def compile_piece(piece: GraphModule, inputs: Sequence[Any]) -> Code:
        make_room_for_graphs(dynamo.traced_code()[0])
        return _compiled(piece, inputs, options, origin, subject)

    whole = pieces.in_pieces(module, compile_piece)

    def call(*inputs: Any) -> Any:
        misses.note_a_run()
        return whole(*inputs)

    return call


def _refuse(message: str, *_: Any) -> None:
    raise InputError(message)


class CompiledGraph:
    def __init__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        options: Options,
        origin: dynamo.Origin,
        subject: subjects.Subject,
    ) -> None:
        self.graph = DynamoGraph(module, inputs)
        self.origin = origin
        self.routes: list[Route] = []
        self.has_fused_loss = False
        self.early_moves: list[str] = []
        self.passes = Passes(lambda cause: _warn(subject.name_for(origin.code), "with Inductor in part", cause))
        self._budget = options.budget
        self._by_kind: dict[Hashable, Route] = {}
        self._open: list[tuple[Hashable, Route]] = []  # the routes for many sizes, each with its flags
        self._overlap = Overlaps(self.graph)
        self._detours: dict[str, Route] = {}
        self._fixed_plans = 0
        self._has_warned = False
        self._bare_code: Code = self.graph.run  # the general route's, without what is wrapped around it
        self._general = self._general_route(module, inputs, options)
        self._is_first_call = True
        self._has_known_plans = known_plans.has_any(self.graph)
        is_free_to_save = options.saved_share is None  # a plan has chosen for itself what it saves
        self._may_plan_steps = (
            is_free_to_save and self.graph.can_search_steps and bool(self._budget or self._has_known_plans)
        )
        self._misses = counter_for(self.origin.code)
        self._subject = subject
        self._subject.add(self)
        self.name = self._subject.name_for(self.origin.code)
        if self._general:
            self.routes.append(self._general)

    def _general_route(self, module: GraphModule, inputs: Sequence[Any], options: Options) -> Route | None:
        """Returns the route for all calls, if the graph can have no plan."""
        graph = self.graph
        if any(tensor.is_neg() or tensor.is_conj() for tensor in tensors_in(inputs)):
            return eager_route(graph, "an input is a lazily negated or conjugated view")
        obstacle = graph.obstacle
        # Only now does Inductor know which inputs its CUDA graphs need not copy.
        if options.inductor.get("triton.cudagraphs") and any(map(draws_random_numbers, module.graph.nodes)):
            obstacle = obstacle or RANDOM
        if not obstacle:
            return None
        unused = UnusedOutputs(module.graph, graph.weights) if graph.trains else None
        feeders = feeders_of(_example_results(module, graph.updated))
        if graph.trains:
            guard_singular_outputs(module)
        skip_autotuners(AfterPatterns)
        try:
            code = self.passes.compile(module, list(inputs), options, graph.trains)
        except dynamo.SIGNALS:
            raise
        except Exception as error:
            return route_without_inductor(graph, error)
        self._bare_code = code
        if feeders:
            code = _refusing_partial_gradients(code, feeders, graph.updated)
        if unused:
            code = unused.around(code)
        elif options.inductor.get("triton.cudagraphs"):
            code = _with_outputs_of_its_own(code)
        if any(one.recipe for one in self.passes.compiled):
            return Route(DEFAULT, code, updated=graph.updated)
        return Route(INDUCTOR, code, obstacle, updated=graph.updated)

    def call(self, *inputs: Any) -> Any:
        self._misses.note_a_run()
        route = self._route_for(inputs)
        if route.updated and self._overlap(route.updated, inputs):
            route = self._detour(_OVERLAPPING)
        try:
            outputs = route.code(*inputs)
        except StopRecomputation:
            raise
        except Exception as error:
            # An update may have been made already, and must not be made twice.
            if route.kind == EAGER or route.updated:
                raise
            outputs = self.graph.run(*inputs)  # if the inputs are at fault, this raises what the user expects
            route = self._after_failure(route, error, inputs)
        with _COUNTING:
            route.calls += 1
        if not self._has_warned and (route.failures or route.kind == EAGER):
            self._warn_once(route)
        return outputs

    def call_as_a_bucket(self, *inputs: Any) -> Any:
        """While it compiles, DistributedDataParallel calls each bucket with fake tensors, for its outputs' strides."""
        if dynamo.is_compiling_a_frame():
            return self._bare_code(*inputs)
        return self.call(*map(computed, inputs))  # no guard checks what one bucket hands to the next

    def _route_for(self, inputs: Sequence[Any]) -> Route:
        if is_transformed():
            return self._detour(_TRANSFORMED)
        # A reentrant checkpoint's first pass needed no gradients, and so has drawn Inductor's dropout masks.
        if self._general and (not self._may_plan_steps or is_reentrant_recomputation()):
            return self._general
        # Dynamo's guards hold all else fixed.
        flags = readings()
        sizes = self.graph.sizes.values_in(inputs)
        kind = (flags, sizes)
        if route := self._by_kind.get(kind):
            return route
        if self._general:
            return self._new_route(kind, inputs)
        route = None if self._has_known_plans else self._open_route(flags, sizes)
        if route is None or self._is_better_fixed(route):
            return self._new_route(kind, inputs)
        return self._remember(kind, route)

    def _is_better_fixed(self, general: Route) -> bool:
        """Whether a new size should get a plan of its own, since nothing could be compiled for all sizes."""
        return general.kind == EAGER and bool(general.failures) and self._fixed_plans < _MOST_FIXED_PLANS

    def _open_route(self, flags: Hashable, sizes: Sequence[int]) -> Route | None:
        return next((route for its, route in self._open if its == flags and route.serves and route.serves(sizes)), None)

    def _remember(self, kind: Hashable, route: Route) -> Route:
        if len(self._by_kind) >= _MOST_KINDS:
            kinds = list(self._by_kind.items())
            self._by_kind = {known: one for known, one in kinds if not (one.serves or one is self._general)}
        self._by_kind[kind] = route
        return route

    def _new_route(self, kind: tuple[Hashable, Sequence[int]], inputs: Sequence[Any]) -> Route:
        call = GraphCall(self.graph, inputs)
        if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return self._general or self._open_route(*kind) or self._detour(_CAPTURING)
        if self.graph.updated and self._overlap(self.graph.updated, inputs):
            return self._detour(_OVERLAPPING)
        with compile_lock:
            return self._by_kind.get(kind) or self._remember(kind, self._choose(call, *kind))

    def _choose(self, call: GraphCall, flags: Hashable, sizes: Sequence[int]) -> Route:
        """Makes the route for a new kind of call. Only the first may search, so that serving never stops for one."""
        seconds = self._subject.share(self.graph, self._budget) if self._is_first_call else 0.0
        if self._general:
            return self._choose_for_steps(call, self._general, seconds)
        choice = Choice(call, self._budget, seconds)
        route = choice.tuned()
        self._is_first_call = False
        self._subject.spent += choice.searched_seconds
        if not self.graph.sizes.vary:
            return self._listed(route or choice.untuned(), call)
        if route:
            self._listed(route, call)
        # Also beside a tuned plan, so that the next size does not wait for a compiler.
        general = self._open_route(flags, sizes) or self._opened(call.inputs, len(self._open) < _MOST_OPEN_PLANS)
        if not route and self._is_better_fixed(general):
            self._fixed_plans += 1
            route = self._listed(choice.untuned(), call)
            route.failures.insert(0, f"sizes that vary could not be compiled: {general.failures[-1]}")
        if not route:
            general.failures += [failure for failure in choice.failures if failure not in general.failures]
        return route or general

    def _choose_for_steps(self, call: GraphCall, general: Route, seconds: float) -> Route:
        choice = StepChoice(call, self._bare_code, self._subject.count_without_graph)
        route = choice.tuned(self._budget if self._is_first_call else 0.0, seconds)
        self._is_first_call = False
        self._subject.spent += choice.searched_seconds
        if route is None:
            general.failures += [failure for failure in choice.failures if failure not in general.failures]
            general.why = choice.why or general.why
            return general
        route.updated = general.updated
        return self._listed(route, call)

    def _listed(self, route: Route, call: GraphCall) -> Route:
        shapes = [call.inputs[place].shape for place in call.signature.activations.values()]
        listed = ", ".join("x".join(map(str, shape)) or "()" for shape in shapes)
        route.inputs = f"inputs ({listed})" if len(shapes) > 1 else listed
        self.routes.append(route)
        return route

    def _opened(self, inputs: Sequence[Any], may_plan: bool) -> Route:
        """Makes a route for these sizes and their like."""
        route = Choice(GraphCall(self.graph, inputs, is_open=True)).untuned(may_plan)
        route.inputs = "any size"
        self._open.append((readings(), route))
        self.routes.append(route)
        return route

    def _detour(self, why: str) -> Route:
        with _COUNTING:
            if why not in self._detours:
                self._detours[why] = eager_route(self.graph, why)
                self.routes.append(self._detours[why])
            return self._detours[why]

    def _after_failure(self, failed: Route, error: Exception, inputs: Sequence[Any]) -> Route:
        """Returns the route that counts this call. Later calls go to the next in line, unless memory ran out."""
        failure = f"the {failed.kind} failed" if failed.plan else f"{failed.kind} failed"
        failure += f" ({one_line(error)})"
        if not isinstance(error, torch.OutOfMemoryError):
            with compile_lock:
                following = self._next_after(failed, inputs)
                following.failures[:0] = [*failed.failures, failure]
                kinds = list(self._by_kind.items())
                self._by_kind = {kind: following if one is failed else one for kind, one in kinds}
                self._open = [(flags, following if one is failed else one) for flags, one in self._open]
                if self._general is failed:
                    self._general = following
        return self._detour(failure)

    def _next_after(self, failed: Route, inputs: Sequence[Any]) -> Route:
        if failed.plan and self._general:
            return self._general
        if failed.plan:
            following = inductor_route(GraphCall(self.graph, inputs, is_open=failed.serves is not None))
        else:
            following = eager_route(self.graph, "")
        following.inputs = failed.inputs
        following.serves = failed.serves
        self.routes.append(following)
        return following

    def _warn_once(self, route: Route) -> None:
        self._has_warned = True
        causes = "; ".join(route.failures) or route.why
        taker = {EAGER: "eagerly", INDUCTOR: "with Inductor"}.get(route.kind, f"with the {route.kind}")
        _warn(self.name, taker, causes)


def _example_results(module: GraphModule, updated: Sequence[int]) -> list[Any]:
    """Returns its outputs, and then the inputs that it updates, which are outputs too to autograd."""
    outputs: Any = module.graph.output_node().args[0]
    inputs = module.graph.find_nodes(op="placeholder")
    results = [*outputs, *(inputs[place] for place in updated)]
    return [dynamo.example_value(result) if isinstance(result, Node) else result for result in results]


def _refusing_partial_gradients(code: Code, feeders: Feeders, updated: Sequence[int]) -> Code:
    def run(*inputs: Any) -> Any:
        outputs = code(*inputs)
        refuse_partial_gradients([*outputs, *(inputs[place] for place in updated)], feeders)
        return outputs

    return run


def _with_outputs_of_its_own(code: Code) -> Code:
    """Copies the outputs, since Inductor's CUDA graphs return memory that the next call overwrites."""

    def run(*inputs: Any) -> Any:
        tensors = tensors_in(inputs)
        return Results(code(*inputs), tensors).for_the_caller(tensors)

    return run
