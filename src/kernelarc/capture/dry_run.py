"""Runs the user's function on its examples, and leaves it, them and the random state as they were."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kernelarc.capture import objects
from kernelarc.capture.calls import Arguments
from kernelarc.capture.observation import Observation, observe
from kernelarc.guard.correctness.compare import same_bits
from kernelarc.problem.errors import InputError, one_line
from kernelarc.problem.examples import first_unusual
from kernelarc.runtime.bridge import flattened, outline_of
from kernelarc.runtime.objects import Path
from kernelarc.runtime.state import State, TooMuchState
from kernelarc.runtime.torch_compat.core import AnyDropout, pytree


class DryRun(NamedTuple):
    state: State  # once any caches are filled
    outline: Any  # how to rebuild what it returns; None if that is plain
    objects: dict[str, list[list[Path]]]  # the reach of each argument with state
    is_forward: bool  # it is a module, and calling it does no more than its `forward`
    graph_outline: Any  # see runtime/in_graph.py
    updates: bool  # an input, a weight or an object


class _Run(NamedTuple):
    seen: list[Observation]
    assigned: str | None  # the name of anything that it assigned to
    updates: bool  # a tensor, in place
    is_random: bool


def state_of(function: Callable[..., Any]) -> State:
    try:
        return State(function)
    except TooMuchState as error:
        raise InputError(str(error)) from error


def _run(
    function: Callable[..., Any], state: State, examples: Sequence[Arguments], device: torch.device, call: Any = None
) -> _Run:
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        made = tensor.detach().clone()
        copies.append((made, made._version, tensor))
        return made

    def generators() -> list[torch.Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]

    copies: list[tuple[torch.Tensor, int, torch.Tensor]] = []
    seen = []
    gpus = [device] if device.type == "cuda" else []
    weights = objects.copied(state.weights.read(), copy)
    with torch.no_grad(), torch.random.fork_rng(gpus), state.weights.replaced(weights):
        before = generators()
        for index, example in enumerate(examples):
            try:
                seen.append(observe(function, objects.copied(example, copy), weights, call))
            except InputError:
                raise
            except Exception as error:
                raise InputError(f"the function fails on example {index}: {one_line(error)}") from error
        replaced = next((name for name, tensor in state.weights.read().items() if tensor is not weights[name]), None)
        is_random = not all(map(torch.equal, before, generators()))
    # A batch norm updates its statistics without a new version.
    updates = any(made._version != version or _differs(made, source) for made, version, source in copies)
    return _Run(seen, replaced or state.change(), updates, is_random)


def _differs(copy: torch.Tensor, source: torch.Tensor) -> bool:
    return copy.layout == torch.strided and not same_bits(copy, source.detach().clone())


def _refuse_dropout(function: Callable[..., Any], state: State) -> None:
    """Other random numbers are left to the guard, which sees whether they reach the answer."""
    for name, _, key, value in [("the module", None, "", function), *state.settings]:
        rate = value.p * value.training if isinstance(value, AnyDropout) else value if "drop" in str(key).lower() else 0
        if isinstance(rate, float) and rate > 0:
            raise InputError(
                f"the answer is random, since dropout is on in {name} (p = {rate:g}), and no "
                "kernel can be checked against it: call eval(), set p to 0, or optimise the parts on either side"
            )


@torch.inference_mode(False)  # its tensors have no version counters
def dry_run(function: Callable[..., Any], examples: Sequence[Arguments], device: torch.device) -> DryRun:
    _run(function, state_of(function), examples, device)
    run = _run(function, state := state_of(function), examples, device)
    if run.assigned:
        raise InputError(
            f"the function changes {run.assigned} when it runs, which a kernel would not: update tensors in place"
        )
    if run.is_random:
        _refuse_dropout(function, state)
    names = dict.fromkeys(name for seen in run.seen for name in seen.uses)
    reaches = {name: objects.reach_of([seen.uses[name] for seen in run.seen if name in seen.uses]) for name in names}
    results = [seen.returned for seen in run.seen]
    outline = _outline(results)
    is_forward = isinstance(function, torch.nn.Module) and (
        _run(function, state, examples[:1], device, function.forward).seen[0].work == run.seen[0].work
    )
    updates = run.updates or bool(reaches)
    return DryRun(state, outline, reaches, is_forward, None if updates else _graph_outline(results), updates)


def _outline(results: Sequence[Any]) -> Any:
    # The guard reads a sequence of one as that one value.
    if not any(first_unusual(result) or (isinstance(result, list | tuple) and len(result) == 1) for result in results):
        return None
    if unusual := first_unusual(list(map(flattened, results))):
        raise InputError(f"the function returns {unusual}: return tensors, in tuples, lists, dicts or dataclasses")
    if any(outline_of(result) != outline_of(results[0]) for result in results):
        raise InputError("the function returns other kinds of object for different examples: optimise them apart")
    return outline_of(results[0])


def _graph_outline(results: Sequence[Any]) -> Any:
    """If it always returns the same nest of tensors and None."""
    found = [(outline_of(result), [leaf is not None for leaf in flattened(result)]) for result in results]
    leaves = pytree.tree_leaves(list(map(flattened, results)))
    is_plain = all(leaf is None or isinstance(leaf, torch.Tensor) for leaf in leaves)
    return found[0] if is_plain and found.count(found[0]) == len(found) else None
