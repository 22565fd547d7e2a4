"""A function and its examples as a problem, and the interface by which a result then stands in for the function."""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from kernelarc.capture import arguments, branches, saved_copy, sizes, source, training
from kernelarc.capture.graph_problem import GraphProblem
from kernelarc.capture.recorder import Recorder
from kernelarc.capture.serialize import serialize
from kernelarc.capture.sizes import Sample
from kernelarc.capture.traces import Trace, trace_of
from kernelarc.capture.user_function import UserFunction
from kernelarc.capture.whole_problem import closed_digest, draft_whole
from kernelarc.capture.workloads import Draft, Row, TensorFile
from kernelarc.compiler.codegen.layout import wrapped
from kernelarc.problem import examples
from kernelarc.problem.candidate import ENTRY, Candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.model import Problem, Tolerance
from kernelarc.problem.one_file import with_bridge
from kernelarc.problem.reference import import_source
from kernelarc.runtime.flags import DEFAULT_DEVICE
from kernelarc.runtime.interface import Interface, autocast_of

MAX_SAMPLE_BYTES = 16 * 10**9
Function = Callable[..., Any]


class Capture:
    """`problem` traces the function. Only then are `interface`, `saved` and `candidate` there to be used."""

    interface: Interface
    saved: dict[str, Any]
    _draft: Draft

    def __init__(
        self, function: Function, example_inputs: Any, trains: bool | None = False, options: Collection[str] = ()
    ) -> None:
        """`trains` is None to go by what needs gradients. `options` names which of the user's callables are given."""
        self.user = UserFunction(function, example_inputs, aliases=not options)  # those take each argument on its own
        self._options = options
        self.function = function
        self.device = self.user.device
        self.examples = self.user.examples
        self.why_broken = ""  # the cause of a graph break
        self._trains = trains
        self._graphs: GraphProblem | None = None

    @property
    def has_the_functions_signature(self) -> bool:
        """Otherwise the problem's workloads are parts of the function."""
        return self._graphs is None or self._graphs.is_whole

    def problem(
        self,
        scratch: Path,
        tolerance: Tolerance,
        check: Function | None = None,
        make_inputs: Function | None = None,
        samples: Sequence[Sample] = (),
        *,
        is_saved: bool = False,
    ) -> Problem:
        """Its tensors are written to `scratch`. With `is_saved`, so are all those of the function, for `load`."""
        samples = samples or sizes.plan_samples(self.examples, {}, None, bool(make_inputs))
        if (needed := sum(sample.input_bytes(self.examples[sample.example]) for sample in samples)) > MAX_SAMPLE_BYTES:
            limit = f"{needed / 1e9:,.0f} GB, and may take {MAX_SAMPLE_BYTES / 1e9:.0f}"
            raise InputError(f"the examples at other sizes would take {limit}: narrow the range, or give make_inputs")
        generator_arguments = self._generator_arguments(make_inputs, samples[0]) if make_inputs else ""
        file = TensorFile()
        draft = self._draft = self._drafted(samples, make_inputs, file)
        self.interface = draft.interface
        tail = draft.tail
        private: dict[str, Any] = {}
        if make_inputs and self.has_the_functions_signature:
            kept = () if self._graphs else self.user.inputs  # a graph takes only tensors from it
            tail += source.generator(self.user.signature, kept, generator_arguments, draft.taken)
            private["make_inputs"] = make_inputs
        if check and self.has_the_functions_signature:
            tail += source.CHECKER
            private["check"] = check
        if private:
            saved = serialize(private | {"outline": draft.outline}, " or ".join(private), is_shared=False)
            tail += source.private_loader(saved.version, file.add_text(saved.text))
        reference = self._text(draft.head, tail)
        rows = self._with_cotangents(reference, make_inputs, file) if draft.interface.trains else draft.rows
        self.saved = saved_copy.save(self.function, self.user.holdings, file) if is_saved else {}
        path = scratch / "examples.safetensors"
        digest = file.write(path)
        weights = self._graphs.weights if self._graphs else ""
        return Problem(
            name=self.user.name,
            reference=reference,
            outputs={source.OUTPUT: "any"},
            workloads=tuple(row.workload(index, weights, digest, tolerance) for index, row in enumerate(rows)),
            generator="generate" if "make_inputs" in private else None,
            checker="verify" if "check" in private else None,
            origin="function",
            trains=draft.interface.trains,
            flags=draft.interface.flags,
            files={digest: path},
        )

    def candidate(self, function: Function) -> Candidate:
        """Returns another callable with the same parameters. It gets the weights that it shares with the original."""
        graphs = self._graphs
        variants = graphs.variants if graphs else []
        objects = [variant.signature.objects for variant in variants if variant.signature]
        shared = set.intersection(*(set(one.step.weights.values()) for one in variants)) if variants else set()
        autocast = variants[0].step.autocast if variants else autocast_of(self.device.type)
        calling = self.user.calling("_constants")
        body = [f"return {calling}" if self._draft.outline is None else f"return _leaves({calling})"]
        if graphs and any(one.signature and (one.signature.objects or one.signature.stored) for one in variants):
            body = graphs.calls_of(calling)
        tail = source.start(
            entry="forward" if self.interface.trains else "run",
            parameters=graphs.parameters if graphs else self.user.inputs,
            weights=graphs.weights if graphs else "",
            shared=sorted(shared),
            contexts=source.contexts_of(self.device.type, autocast, self.interface.flags[DEFAULT_DEVICE]),
            body=body,
            saved=serialize((function, self.user.constants, objects), "start", self.user.holdings.known_name),
        )
        if graphs and self.interface.trains:
            tail += graphs.trainer()
        return Candidate(files={ENTRY: self._text(source.shown(function), tail)})

    def _text(self, head: str, tail: str) -> str:
        helpers = ["gradients"] if self.interface.trains else []
        return wrapped(with_bridge(head, *helpers) + tail if tail else head)

    def _drafted(self, samples: Sequence[Sample], make_inputs: Function | None, file: TensorFile) -> Draft:
        user = self.user
        self._graphs = None
        may_train = training.may_train(user) if self._trains is None else self._trains
        trains = self._trains or (may_train and any(tensor.requires_grad for tensor in user.tensors))
        digest = "" if trains else closed_digest(user)
        traces = self._traces(samples, make_inputs, may_train, stops_at_a_break=bool(digest))
        if not traces:
            if draft := draft_whole(user, digest, samples, make_inputs, file):
                return draft
            traces = self._traces(samples, make_inputs, may_train, stops_at_a_break=False)
        if ("check" in self._options or "start" in self._options) and any(trace.drops_an_argument for trace in traces):
            if digest and (draft := draft_whole(user, digest, samples, make_inputs, file)):
                return draft
            if "start" not in self._options:  # `check` then gets whole calls, after the search
                self.why_broken = "`check` may read an argument that the graph does not use"
                traces = [trace._replace(signature=None) for trace in traces]
        if may_train:
            training.require_gradients(traces, is_asked=bool(self._trains))
        self._graphs = GraphProblem(traces, user.inputs, self.device.type, self.why_broken)
        return self._graphs.draft(user.name, file, is_generated=bool(make_inputs) and self._graphs.is_whole)

    def _traces(
        self, samples: Sequence[Sample], make_inputs: Function | None, may_train: bool, stops_at_a_break: bool
    ) -> list[Trace]:
        """Returns none if it stops at a graph break."""
        user = self.user
        recorder = Recorder(user, any(sample.bucket for sample in samples), stops_at_a_break)
        traces: list[Trace] = []

        def all_samples() -> Iterator[Sample]:
            yield from samples
            yield from list(branches.doubtful_samples(traces))

        with recorder.restoring(), torch.set_grad_enabled(may_train):
            for sample in all_samples():
                with user.trying(sample):
                    call = user.call_at(sample, make_inputs)
                    run = recorder.record(call)
                    if run is None:
                        return []
                    if run.is_random and not (user.is_recorded or any(step.needs for step in run.steps)):
                        user.holdings.refuse_dropout()
                    if not traces:
                        recorder.require_faithful(call)
                traces.append(trace_of(run, sample, user.signature, user.given))
        self.why_broken = recorder.why_broken
        return traces

    def _with_cotangents(self, reference: str, make_inputs: Function | None, file: TensorFile) -> list[Row]:
        assert self._graphs
        module = import_source(reference)
        vars(module)["make_inputs"] = make_inputs
        rows = []
        for row in self._draft.rows:
            with self.user.trying(row.sample), torch.autocast(self.device.type, enabled=False), torch.no_grad():
                made = {}
                if None in row.layouts.values():
                    torch.manual_seed(0)
                    made = module.generate({"example": row.kind} | row.sample.sizes, self.device)
                values = [
                    examples.rebuild(layout, file.tensors.__getitem__) if layout else made[name]
                    for name, layout in row.layouts.items()
                ]
                inputs = arguments.copied(values, lambda tensor: tensor.detach().to(self.device))
                cotangents = file.add(training.cotangents_for(module, inputs))
            rows.append(row._replace(layouts=row.layouts | {self._graphs.cotangents: cotangents}))
        return rows

    def _generator_arguments(self, make_inputs: Function, sample: Sample) -> str:
        signature = inspect.signature(make_inputs)
        if sample.sizes:
            try:
                signature.bind(**sample.sizes)
            except TypeError as error:
                raise InputError(f"with dynamic, make_inputs takes {' and '.join(sample.sizes)}: {error}") from error
            return ", ".join(f"{name}=axes[{name!r}]" for name in sample.sizes)
        takes_index = any(one.default is one.empty for one in signature.parameters.values())
        if not takes_index and len(self.examples) > 1:
            raise InputError("with several examples, make_inputs must take the number of the example to imitate")
        return "example" if takes_index else ""
