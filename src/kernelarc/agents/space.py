"""Everything that can be tried on one problem and one device, and each recipe as source."""

import collections
import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from kernelarc.agents import declared
from kernelarc.agents.pipeline import MOVES as MOVES
from kernelarc.agents.pipeline import SITE_KINDS, apply_recipe
from kernelarc.compiler.codegen import solution
from kernelarc.compiler.codegen.names import unique_name
from kernelarc.compiler.codegen.plan import Plan, write_plan
from kernelarc.compiler.forms import Form, form_of, training_form_of, with_loops_joined, with_loops_vectorized
from kernelarc.compiler.frontend.buckets import Bucket
from kernelarc.compiler.frontend.graph_breaks.form import with_parts
from kernelarc.compiler.frontend.graph_breaks.variables import Sampler, Subject
from kernelarc.compiler.move import KnobValues, Move, Phase
from kernelarc.compiler.passes import inductor
from kernelarc.compiler.passes.recompute import RECOMPUTE, SAVED, SHARES
from kernelarc.compiler.patterns.binding import BINDING, WHOLE
from kernelarc.compiler.program import Program, RaggedGuess, confirm_none
from kernelarc.compiler.sites import SITES, Site, find_sites
from kernelarc.device.target import Target
from kernelarc.guard.correctness.guesses import confirm
from kernelarc.problem.candidate import ENTRY, Candidate, content_hash
from kernelarc.problem.errors import InputError
from kernelarc.problem.model import Problem
from kernelarc.problem.recipe import Knob, Knobs, Recipe
from kernelarc.problem.shapes import Shape
from kernelarc.runtime.inductor.aoti import has_tools
from kernelarc.runtime.inductor.persistent_reduction import WHOLE_ROWS
from kernelarc.runtime.torch_compat.aot import saving
from kernelarc.runtime.torch_compat.core import OpOverload
from kernelarc.store.names import START, TORCH_COMPILE, source_in

COMPILERS = {"inductor", "exact_fusion"}  # the moves that run Inductor
# A graph may be possible only once the host no longer waits, and a product's moves once a convolution is a product.
# Attention's kernels may need its mask simplified. Each opener has the phases of the moves that are tried after it.
_OPENERS = {
    "no_host_sync": set(Phase),
    "quantised_gemm": set(Phase),
    "vectorize_loops": set(Phase),
    "patch_product": set(Phase),
    "plain_attention": {Phase.ATTENTION},
}
_STOCK = "stock"
_REMEMBERED = 1 << 13  # recipes


def recipe_key(recipe: Recipe) -> str:
    return json.dumps(recipe, sort_keys=True)


def describe(recipe: Recipe) -> str:
    def with_knobs(name: str, knobs: Knobs) -> str:
        if name == SITES:
            kernels = collections.Counter("+".join(json.loads(str(choice))) or "library" for choice in knobs.values())
            counted = ", ".join(f"{count} {kernel}" for kernel, count in sorted(kernels.items()))
            return f"{name}({counted}; {content_hash(recipe_key({name: knobs}), 4)})"
        shown = [
            knob if on is True else f"{knob}={on}" for knob, on in knobs.items() if on is not False or source_in(recipe)
        ]
        return f"{name}({', '.join(shown)})" if shown else name

    order = [*MOVES, *recipe]
    return " + ".join(with_knobs(name, recipe[name]) for name in sorted(recipe, key=order.index)) or "the reference"


def compatible(names: Iterable[str]) -> bool:
    """A source, or `torch.compile`, is a whole implementation and joins with nothing."""
    listed = list(names)
    if len(listed) > 1 and not all(name in MOVES for name in listed):
        return False
    slots = [MOVES[name].slot or name for name in listed if name in MOVES]
    return len(set(slots)) == len(slots)


def standalone(program: Program) -> Candidate:
    """Returns a program that has no reference, such as a site, as a candidate whose function is its plan."""
    parameters = [f"input_{index}" for index, node in enumerate(program.nodes) if node.op == "placeholder"]
    route = solution.Route("plan_0", "one site", (), write_plan("plan_0", program, parameters))
    return Candidate(files=solution.assemble([route], "", parameters, []).files, function=route.name)


class Start:
    """Programs as a recipe leaves them, on which later moves are tried."""

    def __init__(self, recipe: Recipe, programs: Sequence[Program]) -> None:
        self.recipe = recipe
        self.programs = programs
        self._copies: dict[int, Program] = {}  # that no move has changed. Copying takes longer than most moves do

    def may_apply(self, move: Move, knobs: Knobs) -> bool:
        """It is only sure when it says no."""
        for index, program in enumerate(self.programs):
            if move.needs or program.is_bucketed:
                return True
            copy = self._copies.pop(index, None) or program.copy()
            if move.apply(copy, knobs):
                return True
            self._copies[index] = copy
        return False


class Space:
    def __init__(
        self,
        problem: Problem,
        function: Callable[..., Any],
        shapes: Sequence[Shape],
        gated: Sequence[int],
        target: Target,
        start: Candidate | None = None,
        authored: Callable[[str], Candidate] | None = None,
        strict: bool = False,
        deterministic: bool = False,
        sampler: Sampler | None = None,
        limits_memory: bool = False,
    ) -> None:
        """Without a `sampler`, a reference that does not trace is not searched for parts that do.

        Nor is anything guessed about a ragged batch, since no guess could be tried.
        """
        self._problem = problem
        self.shapes = shapes
        self.target = target
        self.counts_the_host = True
        self._deterministic = deterministic
        self._start = start
        self._authored = authored
        self.shape_count = len(shapes)
        taken: set[str] = set()
        self._parameters = [unique_name(name, taken) for name in problem.input_names]
        varying = len(gated) < len(self._parameters)
        if varying and any(shape.bucket for shape in shapes):
            raise InputError("make_inputs must give the same shapes and scalars whenever it gets the same sizes")
        # What a plan takes and a gate sees: the gradients of the outputs come only with the backward pass.
        self._taken = len(self._parameters) - problem.trains
        self._gated = [index for index in gated if index < self._taken]
        self._buckets = [Bucket(shape, self._taken) if shape.bucket else None for shape in shapes]
        weights = tuple(place for place, spec in enumerate(problem.workloads[0].inputs) if spec.kind == "weights")
        whole = Program(target, None, has_varying_inputs=varying, weight_parameters=weights)
        whole.varying_inputs = tuple(place for place in range(len(self._parameters)) if place not in gated)
        turn = sampler.turn if sampler else contextlib.nullcontext

        def tried(shape: Shape, guesses: Sequence[RaggedGuess]) -> list[bool]:
            return confirm(function, sampler.draw(shape.workloads[0]), guesses) if sampler else confirm_none(guesses)

        def tried_in_turn(shape: Shape, guesses: Sequence[RaggedGuess]) -> list[bool]:
            with turn():
                return tried(shape, guesses)

        self._forms = [
            training_form_of(function, shape, bucket, whole)
            if problem.trains
            else form_of(function, shape, bucket, whole, functools.partial(tried, shape))
            for shape, bucket in zip(shapes, self._buckets, strict=True)
        ]
        with turn():  # a family's guesses are tried on the device
            for move in MOVES.values():
                if move.slot == WHOLE and move.runs_on(target):
                    move.knobs([form.programs[0] for form in self._forms])
        if self._needs_parts():
            self._forms = [
                with_loops_joined(form, functools.partial(tried_in_turn, shape))
                for form, shape in zip(with_loops_vectorized(self._forms), shapes, strict=True)
            ]
        if sampler and not problem.trains and self._needs_parts():
            subject = Subject(problem, sampler, confirm)
            self._forms = [with_parts(form, subject, shape) for form, shape in zip(self._forms, shapes, strict=True)]
        # Recomputing is slower, so it is tried only under a limit.
        self._leaner_forms: dict[Knob, list[Form]] = {}
        for share in SHARES if problem.trains and limits_memory else ():
            with saving(share):
                pairs = zip(shapes, self._buckets, strict=True)
                self._leaner_forms[share] = [training_form_of(function, *pair, whole) for pair in pairs]
        self.programs = [program for form in self._forms for program in form.programs]
        self.knobs: dict[str, KnobValues] = {}  # of the moves that apply
        self.priors: dict[str, list[Knobs]] = {}
        self._openers: dict[str, Recipe] = {}
        self._all_apply = functools.lru_cache(_REMEMBERED)(self._find_if_all_apply)  # each answer rewrites the graphs
        starts = [Start({}, self.programs)]
        for name in filter(self.is_for_this_device, MOVES):
            suitable = [one for one in starts if all(MOVES[name].phase in _OPENERS[opener] for opener in one.recipe)]
            if any(self._offer(name, one, strict) for one in suitable if one.programs) and name in _OPENERS:
                first = {name: self.priors[name][0]}
                starts.append(Start(first, self.rewritten(first)))
        if deterministic:
            self.withdraw("cudnn_search")  # each process may time its way to other sums
            self._hold("attention_backward", "atomics", False)
        if start:
            self.admit(START)

    def _offer(self, name: str, start: Start, strict: bool) -> bool:
        """Makes a move part of the space, if it applies after that start."""
        first = start.recipe
        # The guard cannot tell precision where a checker decides.
        knobs, priors = MOVES[name].options(start.programs, strict)
        likely = (prior for prior in priors if start.may_apply(MOVES[name], prior))
        if applies := any(self.is_valid(first | self.with_needs({name: prior})) for prior in likely):
            self.knobs[name] = knobs
            self.priors[name] = priors
            self._openers[name] = first
        return applies

    def _needs_parts(self) -> bool:
        """Not if a family may take the whole: each try on a part runs the slow rest, which would eat its budget."""
        wholes = [form.programs[0] for form in self._forms]
        bound = [move for move in MOVES.values() if move.slot == WHOLE and move.runs_on(self.target)]
        return any(whole.graph is None for whole in wholes) and not any(move.knobs(wholes)[BINDING] for move in bound)

    @property
    def operators(self) -> frozenset[str]:
        """Its structure, without names or sizes. Views and copies are left out, since they are a matter of style."""
        targets = {node.target for program in self.programs for node in program.nodes}
        found = {
            str(target.overloadpacket) for target in targets if isinstance(target, OpOverload) and not target.is_view
        }
        return frozenset(found - {"aten.clone", "aten._unsafe_view"})

    def withdraw(self, move: str) -> None:
        self.knobs.pop(move, None)
        self.priors.pop(move, None)

    def _hold(self, move: str, knob: str, value: Knob) -> None:
        if knob in self.knobs.get(move, {}):
            self.knobs[move] = {**self.knobs[move], knob: [value]}
            self.priors[move] = [prior for prior in self.priors[move] if prior[knob] == value]

    def ignore_the_host(self) -> None:
        """For a clock that does not count its time. Inductor's usual code is then the baseline's, and comes later."""
        self.counts_the_host = False
        self._hold("inductor", inductor.DIRECT, False)
        self._hold("inductor", inductor.AHEAD, False)
        self.priors.get("inductor", []).sort(key=lambda prior: not prior.get(WHOLE_ROWS))

    def prefer_libraries(self) -> None:
        """For a search with time for one compilation, which then serves the result too."""
        if "inductor" in self.priors and has_tools(self.target.device.type):
            self.priors["inductor"].insert(0, self.priors["inductor"][0] | {inductor.AHEAD: True})

    def keep_roundings(self) -> None:
        """For a tolerance that Inductor's usual code misses. Its options are then tried with the reference's casts."""
        if inductor.ROUNDED in self.knobs.get("inductor", {}):
            rounded = [prior | {inductor.ROUNDED: True} for prior in self.priors["inductor"]]
            self.priors["inductor"] = [prior for at, prior in enumerate(rounded) if prior not in rounded[:at]]

    def built_ahead(self, recipe: Recipe, shape: int) -> Recipe:
        """Its like, with a library in the place of what would compile in every process. Itself, if there is none."""
        own = (
            {"inductor": self.priors["inductor"][0]}
            if TORCH_COMPILE in recipe and "inductor" in self.priors
            else recipe
        )
        if not (COMPILERS & own.keys() and has_tools(self.target.device.type)):
            return recipe
        like = own | {name: own[name] | {inductor.AHEAD: True} for name in COMPILERS & own.keys()}
        return like if (plan := self._plan("plan", like, shape)) and "runtime.inductor.aoti" in plan.modules else recipe

    def spare_inductor_the_whole(self) -> None:
        """For a reference that `torch.compile` could not compile in time."""
        if all(form.programs[0].has_parts for form in self._forms):
            self._hold("inductor", inductor.PARTS, True)
        else:
            self.withdraw("inductor")

    def is_for_this_device(self, move: str) -> bool:
        return MOVES[move].runs_on(self.target) and (move != RECOMPUTE.name or bool(self._leaner_forms))

    def with_needs(self, recipe: Recipe) -> Recipe:
        """With the moves that its own adjust or cannot apply without, at their usual knobs."""
        needed = [MOVES[name].needs for name in recipe if name in MOVES]
        needed += [opener for name in recipe for opener in self._openers.get(name, ())]
        return {name: self.priors[name][0] for name in needed if name in self.priors} | recipe

    def loses_precision(self, recipe: Recipe) -> bool:
        offered = [name for name in recipe if name in MOVES and name in self.knobs]
        return any(MOVES[name].loses_precision(recipe[name], self.knobs[name]) for name in offered)

    def offers(self, recipe: Recipe) -> bool:
        """Whether each of its moves applies to this problem on this device, or might."""
        return recipe.keys() <= {*self.knobs, SITES}

    def _source(self, name: str) -> Candidate:
        source = self._start if name == START else self._authored and self._authored(name)
        assert source
        return source

    def admit(self, name: str) -> bool:
        """Makes the knobs that a source declares part of the space. Says whether it has any."""
        if name not in self.knobs:
            source = self._source(name)
            self.priors[name], self.knobs[name] = declared.first_steps(source), declared.declared_knobs(source)
        return any(len(values) > 1 for values in self.knobs[name].values())

    def _apply(self, recipe: Recipe, shape: int, until: type[Site] | None = None) -> tuple[list[Program], set[str]]:
        def rewrite(program: Program) -> set[str]:
            applied = apply_recipe(program, recipe, until)
            if self._deterministic and program.compile_options is not None:
                program.compile_options |= {"deterministic": True}  # or each process may time its way to other sums
            return applied

        return self._form(recipe, shape).rewritten(rewrite)

    def _form(self, recipe: Recipe, shape: int) -> Form:
        share = recipe.get(RECOMPUTE.name, {}).get(SAVED, 1.0)
        return self._leaner_forms.get(share, self._forms)[shape]

    def rewritten(self, recipe: Recipe) -> list[Program]:
        """Returns every shape's programs as the recipe leaves them."""
        return [program for shape in range(len(self.shapes)) for program in self._apply(recipe, shape)[0]]

    def is_valid(self, recipe: Recipe) -> bool:
        """Every move changes something, on some shape."""
        return compatible(recipe) and (bool(source_in(recipe)) or self._all_apply(recipe_key(recipe)))

    def _find_if_all_apply(self, key: str) -> bool:
        return not self._idle_moves(json.loads(key))

    def _idle_moves(self, recipe: Recipe) -> set[str]:
        idle = set(recipe)
        for shape in range(len(self.shapes)):
            if idle:
                idle -= self._apply(recipe, shape)[1]
        return idle

    def without_idle_moves(self, recipe: Recipe) -> Recipe:
        idle = self._idle_moves(recipe)
        return {name: knobs for name, knobs in recipe.items() if name not in idle}

    def sites(self, recipe: Recipe, shape: int) -> list[tuple[Site, Program]]:
        """Returns a shape's sites as the recipe's earlier moves leave them, each with the program that it is in."""
        found = []
        for kind in SITE_KINDS:
            programs, _ = self._apply(recipe, shape, until=kind)
            found += [(site, program) for program in programs for site in find_sites(program, kind)]
        return found

    def _plan(self, name: str, recipe: Recipe, shape: int) -> Plan | None:
        form = self._form(recipe, shape)
        parameters = self._parameters[: self._taken]
        if source_in(recipe):
            tuned = self.render(recipe)
            outputs = self.shapes[shape].seen.destinations
            if self._problem.trains:
                tuned = Candidate(files=tuned.files, entry=tuned.entry, function="forward")
            return solution.outside_plan(name, tuned, parameters, outputs, self.target.device.type)
        if TORCH_COMPILE in recipe:
            return form.compiled_whole(name, parameters, stock=_STOCK in recipe[TORCH_COMPILE])
        programs, applied = self._apply(recipe, shape)
        return form.write(name, programs, parameters) if applied else None

    def gate(self, choices: Sequence[Recipe]) -> Candidate:
        """One recipe for each shape."""
        routes = []
        for index, (shape, bucket, recipe) in enumerate(zip(self.shapes, self._buckets, choices, strict=True)):
            plan = self._plan(name := f"plan_{index}", recipe, index)
            # Only a generator knows how to make valid inputs of another size.
            family = (
                None if self._problem.generator else self._problem.workloads[shape.workloads[0]].axes.get("example")
            )
            row = bucket.row(name if plan else "None", family) if bucket else ""
            if plan or bucket:
                signature = shape.signature[: len(self._gated)]
                routes.append(solution.Route(name, f"{shape.label}: {describe(recipe)}", signature, plan, row))
        if not any(route.plan for route in routes):
            return Candidate(files={ENTRY: self._problem.reference})
        return solution.assemble(routes, self._problem.reference, self._parameters, self._gated, self._problem.trains)

    def stock_compiled(self) -> Candidate:
        """The `torch.compile` that a user would get, as a baseline. As a result it gets the safe options."""
        return self.render({TORCH_COMPILE: {_STOCK: True}})

    def render(self, recipe: Recipe) -> Candidate:
        """One recipe for all shapes."""
        if name := source_in(recipe):
            return declared.with_knobs(self._source(name), recipe[name])
        return self.gate([recipe] * len(self.shapes))
