"""A function that Dynamo breaks up as a problem, if it reaches nothing but its arguments, constants and code.

Its reference is a saved copy of it, so that a kernel family can bind to its signature.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kernelarc.capture import arguments, source
from kernelarc.capture.arguments import Call
from kernelarc.capture.serialize import may_be_secret, serialize, words_in
from kernelarc.capture.sizes import Sample
from kernelarc.capture.user_function import UserFunction
from kernelarc.capture.workloads import Draft, Row, TensorFile, label_of
from kernelarc.problem.errors import InputError
from kernelarc.problem.examples import first_unusual
from kernelarc.runtime import closed
from kernelarc.runtime.bridge import outline_of, thawed
from kernelarc.runtime.flags import DEFAULT_DEVICE, read_flags
from kernelarc.runtime.interface import Interface, Whole, autocast_of
from kernelarc.runtime.torch_compat.core import pytree


class _Trial(NamedTuple):
    sample: Sample
    call: Call
    sequence: str | None  # see `Whole`; None if no result could stand in for this call
    outline: Any
    updates: bool


def closed_digest(user: UserFunction) -> str:
    """Returns nothing if the function or an argument may reach more than its digest says."""
    if first_unusual([named[name] for named in user.named for name in user.inputs]):
        return ""
    words = set(words_in([getattr(inspect.unwrap(user.function), "__code__", None)]))
    if any(may_be_secret(leaf, words) for leaf in pytree.tree_leaves(user.named)):  # its workloads would hold that
        return ""
    for name, value in user.constants.items():
        if callable(value) or any(repr(named[name]) != repr(value) for named in user.named):
            return ""
    try:
        return closed.digest(user.function)
    except closed.NotClosed:
        return ""


def draft_whole(
    user: UserFunction, digest: str, samples: Sequence[Sample], make_inputs: Callable[..., Any] | None, file: TensorFile
) -> Draft | None:
    """Returns None if it cannot be saved, or does what no result can."""
    try:
        saved = serialize({"function": user.function, "constants": user.constants, "digest": digest}, "the function")
        saved_digest = closed.digest(thawed(*saved)["function"])
    except (InputError, ImportError, closed.NotClosed):
        return None
    if saved_digest != digest:  # it was saved without some text, which may matter
        return None
    apart = [sample for sample in samples if not arguments.has_aliases(user.calls[sample.example])]
    trials = [_trial(user, sample, make_inputs) for sample in apart]
    sequence = trials[0].sequence if trials else None
    if sequence is None or any(trial.sequence != sequence for trial in trials):
        return None
    rows = []
    for trial in trials:
        values = arguments.by_name(user.signature, trial.call, user.inputs)
        layouts = {name: None if make_inputs else file.add(value) for name, value in values.items()}
        label = label_of(trial.sample, arguments.tensors_of(values))
        rows.append(Row(trial.sample, trial.sample.example, label, layouts))
    device = user.device.type
    flags = read_flags()
    constants = {name: repr(value) for name, value in user.constants.items()}
    whole = Whole(digest, user.inputs, constants, sequence, autocast_of(device))
    contexts = source.contexts_of(device, whole.autocast, flags[DEFAULT_DEVICE])
    calling = user.calling('SAVED["constants"]')
    return Draft(
        head=source.shown(user.function),
        tail=source.whole(user.inputs, contexts, f"list({calling})" if sequence else calling, saved),
        rows=rows,
        interface=Interface(device, flags, any(trial.updates for trial in trials), whole=whole),
        outline=[trials[0].outline] if sequence else None,
        taken={row.kind: (row.kind, "given") for row in rows},
    )


def _trial(user: UserFunction, sample: Sample, make_inputs: Callable[..., Any] | None) -> _Trial:
    with user.trying(sample), torch.no_grad():
        call = user.call_at(sample, make_inputs)
        copy = arguments.copied(call, arguments.fresh)
        leaves, structure = pytree.tree_flatten(tuple(copy))
        versions = [tensor._version for tensor in arguments.tensors_of(leaves)]
        returned = user.function(*copy.args, **copy.kwargs)
    after, structure_after = pytree.tree_flatten(tuple(copy))
    assigns = structure_after != structure or list(map(id, after)) != list(map(id, leaves))
    updates = versions != [tensor._version for tensor in arguments.tensors_of(leaves)]
    return _Trial(sample, call, None if assigns else _sequence_of(returned), outline_of(returned), updates)


def _sequence_of(returned: Any) -> str | None:
    is_named_tuple = type(returned).__module__ == "torch.return_types"
    if first_unusual(list(returned) if is_named_tuple else returned):
        return None
    is_one_item = type(returned) in (list, tuple) and len(returned) == 1  # the guard would read that as the item
    return type(returned).__name__ if is_named_tuple or is_one_item else ""
