"""A function and its examples as a problem. Its reference calls a copy, with the weights as an input."""

import hashlib
import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import safetensors.torch
import torch

from kernelarc.capture import calls, objects, sizes, source, training
from kernelarc.capture.dry_run import dry_run, state_of
from kernelarc.capture.serialize import serialize
from kernelarc.problem import examples
from kernelarc.problem.candidate import ENTRY, Candidate
from kernelarc.problem.errors import InputError, MachineError, one_line
from kernelarc.problem.model import Input, Problem, Tolerance, Workload
from kernelarc.problem.reference import import_source
from kernelarc.runtime.binder import Binder
from kernelarc.runtime.flags import read_flags
from kernelarc.runtime.kernel import Interface
from kernelarc.runtime.objects import Reach, at, holder
from kernelarc.runtime.torch_compat.core import pytree

MAX_SAMPLE_BYTES = 16 * 10**9


class Capture:
    def __init__(self, function: Callable[..., Any], example_inputs: Any, trains: bool | None = False) -> None:
        """`trains` is None to go by what needs gradients."""
        if not callable(function):
            raise InputError(f"optimize takes a function or a module, not a {type(function).__name__}")
        given = (
            example_inputs if isinstance(example_inputs, calls.Calls) else calls.read_examples(function, example_inputs)
        )
        names, constants = calls.sort_parameters(function, given)
        self.function = function
        self.device = device_of(given, state_of(function).weights.read())
        self.state, outline, reaches, is_forward, graph_outline, updates = dry_run(function, given, self.device)
        self._weights = self.state.weights.read()
        binder = Binder(function, names, constants)
        self._weights_name = _unlike(names, "weights") if self._weights else ""
        self._cotangents_name = _unlike(names, "cotangents")
        self.examples = [dict(zip(names, binder.inputs(*example) or (), strict=True)) for example in given]
        self._skeletons = {name: _skeleton(name, self.examples, read) for name, (read, *_) in reaches.items()}
        for example in self.examples:
            example |= {name: Reach(*paths).state(example[name]) for name, paths in reaches.items()}
        trains = training.seems_to_train(self.state, self.examples) if trains is None else trains
        self._needs = training.needs_of([*self.examples, {self._weights_name: self._weights}]) if trains else []
        if trains and not self._needs:
            raise InputError("training is asked for, and no input or weight has requires_grad")
        kind = self.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        graph_outline = None if autocast else graph_outline
        self.interface = Interface(
            names, constants, outline, kind, reaches, autocast, trains, is_forward, graph_outline, read_flags(), updates
        )

    def _source(self, function: Callable[..., Any], places: Sequence[Any]) -> str:
        saved = {"function": function, "places": places, "skeletons": self._skeletons} | self.interface._asdict()
        text = serialize(saved, [self._weights[name] for name, _ in places])
        names = self._weights_name, self._cotangents_name
        return source.reference_source(self.function, function, self.interface, text, *names, self._needs)

    def candidate(self, function: Callable[..., Any]) -> Candidate:
        """Another callable with the same parameters. It gets the weights that it shares with the original."""
        names = {id(tensor): name for name, tensor in self._weights.items()}
        its = state_of(function)
        shared = {own: names[id(tensor)] for own, tensor in its.weights.read().items() if id(tensor) in names}
        places = [(shared[own], place) for own, place in its.places if own in shared]
        return Candidate(files={ENTRY: self._source(function, places)})

    def problem(
        self,
        scratch: Path,
        tolerance: Tolerance,
        check: Callable[..., Any] | None = None,
        make_inputs: Callable[..., Any] | None = None,
        samples: Sequence[sizes.Sample] = (),
    ) -> Problem:
        """Its tensors are saved in `scratch`."""
        samples = samples or sizes.plan_samples(self.examples, {}, None, bool(make_inputs))
        if (needed := sum(sample.input_bytes(self.examples[sample.example]) for sample in samples)) > MAX_SAMPLE_BYTES:
            limit = f"{needed / 1e9:,.0f} GB, and may take {MAX_SAMPLE_BYTES / 1e9:.0f}"
            raise InputError(f"the examples at other sizes would take {limit}: narrow the range, or give make_inputs")
        reference = self._source(self.function, self.state.places)
        if make_inputs:
            arguments = self._generator_arguments(make_inputs, samples[0])
            reference += source.GENERATOR.format(arguments=arguments, saved=serialize(make_inputs, ()))
        if check:
            reference += source.CHECKER.format(output=source.OUTPUT, saved=serialize(check, ()))
        tensors: dict[str, torch.Tensor] = {}
        rows = [self._inputs(reference, sample, bool(make_inputs), tensors) for sample in samples]
        weights = examples.lay_out(self._weights, tensors)
        path = scratch / "examples.safetensors"
        try:
            safetensors.torch.save_file(tensors, path)
        except safetensors.SafetensorError as error:
            raise MachineError(f"cannot write to {path}: {error}") from error
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]

        def workload(index: int) -> Workload:
            sample = samples[index]
            label, layouts = rows[index]
            inputs = [
                Input(name=name, kind="example", digest=digest, layout=layout)
                if layout
                else Input(name=name, kind="custom")
                for name, layout in layouts.items()
            ]
            if self._weights:
                given = Input(name=self._weights_name, kind="weights", digest=digest, layout=weights)
                inputs.insert(len(self.interface.inputs), given)
            axes = {"example": sample.example} | sample.sizes
            return Workload(
                id=str(index),
                label=label,
                axes=axes,
                inputs=tuple(inputs),
                tolerance=tolerance,
                timed=sample.timed,
                span=sample.bucket,
            )

        return Problem(
            name=_name_of(self.function),
            reference=reference,
            outputs={source.OUTPUT: "any"},
            workloads=tuple(map(workload, range(len(samples)))),
            generator="generate" if make_inputs else None,
            checker="verify" if check else None,
            origin="function",
            trains=self.interface.trains,
            flags=self.interface.flags,
            files={digest: path},
        )

    def _inputs(
        self, reference: str, sample: sizes.Sample, is_generated: bool, tensors: dict[str, torch.Tensor]
    ) -> tuple[str, dict[str, Any]]:
        """A workload's label, and the layout of each input but the weights; None for one that is generated."""
        values = sample.inputs(self.examples[sample.example])
        at_sizes = ", ".join(f"{name}={size}" for name, size in sample.sizes.items())
        label = at_sizes if is_generated and at_sizes else _label(values) or f"example {sample.example}"
        label = f"{at_sizes}: {label}" if sample.axes else label
        layouts = {name: None if is_generated else examples.lay_out(value, tensors) for name, value in values.items()}
        if self.interface.trains or (sample.axes and not sample.timed):
            cotangents = self._try_out(import_source(reference), sample, None if is_generated else values, label)
            layouts |= {self._cotangents_name: examples.lay_out(cotangents, tensors)} if cotangents else {}
        return label, layouts

    def _try_out(self, reference: ModuleType, sample: sizes.Sample, values: Any, label: str) -> dict[str, Any]:
        """Gives the gradients of its outputs, if it trains."""
        gpus = [self.device] if self.device.type == "cuda" else []
        try:
            with torch.random.fork_rng(gpus), torch.autocast(self.device.type, enabled=False), torch.no_grad():
                if values is None:
                    torch.default_generator.manual_seed(0)  # the same call makes the same problem
                    made = reference.generate({"example": sample.example} | sample.sizes, self.device)
                    values = {name: made[name] for name in self.interface.inputs}
                inputs = list(values.values())
                if self._weights:
                    inputs.append(self._weights)
                inputs = objects.copied(inputs, lambda tensor: tensor.detach().to(self.device, copy=True))
                if self.interface.trains:
                    return training.cotangents_for(reference, inputs)
                reference.run(*inputs)
                return {}
        except InputError:
            raise
        except Exception as error:
            taken = ", ".join(f"axis {axis.number} of {axis.path} for {axis.name}" for axis in sample.axes)
            advice = f". It took {taken}; `axes` or `make_inputs` can say otherwise" if taken else ""
            raise InputError(f"the function fails at {label}: {one_line(error)}{advice}") from error

    def _generator_arguments(self, make_inputs: Callable[..., Any], sample: sizes.Sample) -> str:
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
        return 'axes["example"]' if takes_index else ""


def _unlike(names: Sequence[str], wish: str) -> str:
    return wish + "_" * max((len(name) for name in names if name.startswith(wish)), default=0)


def _skeleton(name: str, given: Sequence[dict[str, Any]], read: Sequence[Any]) -> Any:
    """The argument without its tensors' values, from which each judged call gets a new one."""
    found = [example[name] for example in given if example[name] is not None]
    for path in read:
        kinds = {type(part) if holder(part) is not None else None for part in (at(one, path) for one in found)}
        if len(kinds) > 1:
            raise InputError(f"{objects.spelled(name, path)} is of another class in each example: optimise them apart")
    return objects.copied(found[0], lambda tensor: tensor.new_empty(0))


def device_of(*trees: Any) -> torch.device:
    devices: set[torch.device] = set()
    objects.copied(trees, lambda tensor: devices.add(tensor.device))
    if len(devices) != 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        found = " and ".join(sorted(map(str, devices))) or "no device"
        raise InputError(f"the examples and weights must all be on the CPU or on one GPU, and are on {found}")
    return devices.pop()


def _name_of(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    owner = getattr(function, "__self__", None) if name == "forward" else None
    return re.sub(r"\W+", "", name if owner is None else type(owner).__name__)[:60] or "function"


def _label(inputs: Any) -> str:
    shapes = [
        "x".join(map(str, leaf.shape)) or "()" for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor)
    ]
    return ", ".join([*shapes[:3], "..."] if len(shapes) > 3 else shapes)
