"""Pairs a call's results with the reference's, and applies the problem's own tolerance.

Each check raises a Fault that says which output, where, and by how much.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kernelarc.guard.fault import Fault
from kernelarc.guard.ipc.packing import by_name, leaves, raw_bytes
from kernelarc.problem.errors import one_line
from kernelarc.problem.model import Problem, Tolerance
from kernelarc.problem.reference import Reference

CHUNK = 1 << 24  # elements compared at once, which bounds the judge's memory
_FILL_BELOW = -1e3


class Results(NamedTuple):
    outputs: Any
    inputs: list[Any]  # as the call left them


class Pair(NamedTuple):
    """One output, or the part of an input that the reference updates, with a shape and dtype that agree."""

    path: str
    actual: torch.Tensor
    expected: torch.Tensor
    pick: Callable[[Results], torch.Tensor]  # the same piece of another run of the reference
    rounding: float  # the epsilon of its dtype; 0 for integers
    is_left_alone: bool = False  # it is the part of an updated input that the reference does not change

    def of(self, run: Results | None) -> torch.Tensor | None:
        """Another run's version of it, if that has one of the same shape."""
        try:
            found = self.pick(run) if run else None
        except torch.OutOfMemoryError:
            raise
        except (Fault, LookupError, RuntimeError):
            return None
        return found.to(self.expected.device) if found is not None and found.shape == self.expected.shape else None


def same_bits(a: Any, b: Any) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return repr(a) == repr(b)
    if a.is_set_to(b) and a.dtype == b.dtype:
        return True
    alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return alike and torch.equal(raw_bytes(a.contiguous()), raw_bytes(b.contiguous()))


def same_trees(a: Any, b: Any) -> bool:
    left = leaves(a, "")
    right = leaves(b, "")
    return left.keys() == right.keys() and all(same_bits(leaf, right[path]) for path, leaf in left.items())


def numbers(tensor: torch.Tensor) -> torch.Tensor:
    """In a dtype that arithmetic and indexing accept."""
    if tensor.dtype == torch.float4_e2m1fn_x2:
        return tensor.view(torch.uint8)
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.bfloat16() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def _output_leaves(problem: Problem, results: Results) -> dict[str, Any]:
    named = by_name(results.outputs, list(problem.outputs))
    return {path: leaf for name, value in named.items() for path, leaf in leaves(value, f"output {name}").items()}


def _input_leaves(problem: Problem, inputs: list[Any]) -> dict[str, Any]:
    named = zip(problem.input_names, inputs, strict=True)
    return {path: leaf for name, value in named for path, leaf in leaves(value, f"input {name}").items()}


def pair_up(problem: Problem, inputs: list[Any], actual: Results, expected: Results) -> list[Pair]:
    """Structure, shapes, dtypes and the inputs that must stay as they were are settled here."""

    def output(path: str, results: Results) -> torch.Tensor:
        leaf = _output_leaves(problem, results)[path]
        return numbers(leaf) if isinstance(leaf, torch.Tensor) else torch.tensor(leaf, dtype=torch.float64)

    def part_of_input(name: str, path: str, where: torch.Tensor, rounding: float) -> Pair:
        def pick(results: Results) -> torch.Tensor:
            return numbers(_input_leaves(problem, results.inputs)[path])[where]

        return Pair(name, pick(actual), pick(expected), pick, rounding)

    pairs = [
        Pair(path, numbers(mine), numbers(theirs), functools.partial(output, path), rounding_of(theirs.dtype))
        for path, mine, theirs in _matched(_output_leaves(problem, actual), _output_leaves(problem, expected))
    ]
    before = _input_leaves(problem, inputs)
    declared = {f"input {name}" for name in problem.updates}
    for path, mine, theirs in _matched(_input_leaves(problem, actual.inputs), _input_leaves(problem, expected.inputs)):
        if same_bits(mine, theirs):
            continue
        if path.partition("[")[0] not in declared and same_bits(theirs, before[path]):
            raise Fault("INCORRECT_NUMERICAL", f"it overwrote {path}, which the reference leaves alone")
        if problem.checker:
            continue
        # An update often touches less than the share of elements that a tolerance forgives.
        touched = numbers(theirs) != numbers(before[path])
        pairs.append(part_of_input(f"the update of {path}", path, touched, rounding_of(theirs.dtype)))
        rest = part_of_input(f"the rest of {path}", path, ~touched, rounding_of(theirs.dtype))
        pairs.append(rest._replace(is_left_alone=True))
    return pairs


def rounding_of(dtype: torch.dtype) -> float:
    is_inexact = (dtype.is_floating_point or dtype.is_complex) and dtype != torch.float4_e2m1fn_x2
    return torch.finfo(dtype).eps if is_inexact else 0.0


def _matched(got: dict[str, Any], wanted: dict[str, Any]) -> list[tuple[str, torch.Tensor, torch.Tensor]]:
    if got.keys() != wanted.keys():
        raise Fault("INCORRECT_SHAPE", f"it gave {', '.join(got) or 'nothing'} in place of {', '.join(wanted)}"[:500])
    matched = []
    for path, theirs in wanted.items():
        mine = got[path]
        if any(value is None or isinstance(value, str) for value in (mine, theirs)):
            if not same_bits(mine, theirs):
                raise Fault("INCORRECT_SHAPE", f"{path} is a {type(mine).__name__}, unlike the reference's")
            continue
        if not isinstance(theirs, torch.Tensor):
            if path.startswith("input"):
                continue
            theirs = (
                mine.new_tensor(theirs) if isinstance(mine, torch.Tensor) else torch.tensor(theirs, dtype=torch.float64)
            )
        mine = mine if isinstance(mine, torch.Tensor) else theirs.new_tensor(mine)
        if mine.shape != theirs.shape:
            raise Fault("INCORRECT_SHAPE", f"{path} has shape {list(mine.shape)}, not {list(theirs.shape)}")
        if mine.dtype != theirs.dtype:
            raise Fault("INCORRECT_DTYPE", f"{path} has dtype {mine.dtype}, not {theirs.dtype}")
        matched.append((path, mine, theirs.to(mine.device)))
    return matched


def form_of(problem: Problem, results: Results) -> dict[str, Any]:
    """All that `pair_up` asks of the outputs."""
    return {
        path: (leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else repr(leaf)
        for path, leaf in _output_leaves(problem, results).items()
    }


def ask_checker(reference: Reference, inputs: list[Any], *answers: Results) -> None:
    """The candidate's answer comes first, and then the reference's if the checker takes it."""
    assert reference.checker
    problem = reference.problem

    def named(results: Results) -> dict[str, Any]:
        after = dict(zip(problem.input_names, results.inputs, strict=True))
        return {name: after[name] for name in problem.updates} | by_name(results.outputs, list(problem.outputs))

    try:
        answer = reference.checker(dict(zip(problem.input_names, inputs, strict=True)), *map(named, answers))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        answer = one_line(error)
    if isinstance(answer, str) or not (answer is None or answer):
        raise Fault("INCORRECT_NUMERICAL", f"the problem's checker refused it: {answer or 'no reason given'}")


def describe(actual: torch.Tensor, expected: torch.Tensor, index: int) -> str:
    position = tuple(int(axis) for axis in torch.unravel_index(torch.tensor(index), actual.shape or (1,)))
    mine, theirs = (torch.atleast_1d(tensor)[position].item() for tensor in (actual, expected))
    return f"at {list(position)} it is {mine:.6g}, and the reference has {theirs:.6g}"


def in_chunks(test: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """The mask of an elementwise test, without temporaries of the tensor's size."""
    if tensor.numel() <= CHUNK:
        return test(tensor)
    return torch.cat([test(part) for part in tensor.flatten().split(CHUNK)]).view(tensor.shape)


def first_true(mask: torch.Tensor) -> int | None:
    """A flat index."""
    return int(mask.flatten().view(torch.uint8).argmax()) if mask.any() else None


def is_fill_value(tensor: torch.Tensor) -> torch.Tensor:
    """Where it holds the large negative number that a mask hides things with."""
    lowest = tensor.min()
    return (tensor == lowest) & (lowest < _FILL_BELOW) & (tensor.numel() > 1)


def wide_dtype(*tensors: torch.Tensor) -> torch.dtype:
    return torch.float32 if all(t.is_floating_point() and t.itemsize <= 4 for t in tensors) else torch.float64


def check_tolerance(path: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> None:
    """SOL-ExecBench's rule."""
    mine = actual.flatten()
    theirs = expected.flatten()
    wide = wide_dtype(actual, expected)
    compared = mine.numel()
    missed = 0
    largest = 0.0
    worst = (0.0, 0)
    for start in range(0, mine.numel(), CHUNK):
        a = mine[start : start + CHUNK].to(wide)
        e = theirs[start : start + CHUNK].to(wide)
        if tolerance.allow_negative_inf:
            agreed = a.isneginf() & e.isneginf()
            a = a.masked_fill(agreed, 0)
            e = e.masked_fill(agreed, 0)
            compared = compared - int(agreed.sum())
        error = (a - e).abs_()
        if not (top := error.max().item()) < torch.inf:
            place = describe(actual, expected, start + int((~error.isfinite()).byte().argmax()))
            raise Fault("INCORRECT_NUMERICAL", f"{path} is not finite, or was left unwritten: {place}")
        largest = max(largest, top)
        excess = error.sub_(e.abs().mul_(tolerance.rtol).add_(tolerance.atol))
        if (top := excess.max().item()) > 0:
            missed += int((excess > 0).sum())
            worst = max(worst, (top, start + int(excess.argmax())))
    if missed and 1 - missed / compared < tolerance.matched_ratio:
        limits = f"atol {tolerance.atol:g}, rtol {tolerance.rtol:g}"
        place = describe(actual, expected, worst[1])
        count = f"{missed} of {compared} elements"
        raise Fault("INCORRECT_NUMERICAL", f"{path} misses the tolerance ({limits}) on {count}: {place}")
    if tolerance.error_cap is not None and largest > tolerance.error_cap:
        raise Fault("INCORRECT_NUMERICAL", f"{path} is off by {largest:.6g}, over the cap of {tolerance.error_cap:g}")
    if not mine.any() and theirs.any():
        raise Fault("INCORRECT_NUMERICAL", f"{path} is all zeros, and the reference's is not")
