"""Whether a call's results are the reference's. Each check raises a Fault that says which output, where, and by how much."""

from typing import Any, NamedTuple

import torch

from kernelarc.guard.client import Fault
from kernelarc.guard.packing import raw_bytes
from kernelarc.problem.errors import one_line
from kernelarc.problem.model import Tolerance
from kernelarc.problem.reference import Reference

CHUNK = 1 << 24  # elements compared at once, which bounds the judge's memory


class Results(NamedTuple):
    outputs: Any
    inputs: list[Any]  # as the call left them


def leaves(value: Any, path: str) -> dict[str, Any]:
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {name: leaf for key, item in items for name, leaf in leaves(item, f"{path}[{key!r}]").items()}
    return {path: value}


def by_name(returned: Any, names: list[str]) -> dict[str, Any]:
    """Outputs come by position, by name, or alone."""
    if isinstance(returned, dict) and set(names) <= set(returned):
        return {name: returned[name] for name in names}
    if isinstance(returned, list | tuple) and len(returned) == len(names):
        return dict(zip(names, returned, strict=True))
    if len(names) == 1:
        return {names[0]: returned}
    if not names and returned is None:
        return {}
    found = f"{len(returned)} values" if isinstance(returned, dict | list | tuple) else "one value"
    raise Fault("INCORRECT_SHAPE", f"it returned {found}, but the outputs are: {', '.join(names)}")


def same_bits(a: Any, b: Any) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return repr(a) == repr(b)
    alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return alike and torch.equal(raw_bytes(a.contiguous()), raw_bytes(b.contiguous()))


def same_trees(a: Any, b: Any) -> bool:
    left, right = leaves(a, ""), leaves(b, "")
    return left.keys() == right.keys() and all(same_bits(leaf, right[path]) for path, leaf in left.items())


def check_results(
    reference: Reference, tolerance: Tolerance, inputs: list[Any], actual: Results, expected: Results
) -> None:
    problem = reference.problem
    got, wanted = (by_name(results.outputs, list(problem.outputs)) for results in (actual, expected))
    outputs = [pair for name in wanted for pair in _paired(f"output {name}", got[name], wanted[name])]
    updates = []
    for name, before, left, due in zip(problem.input_names, inputs, actual.inputs, expected.inputs, strict=True):
        originals = leaves(before, f"input {name}")
        for path, mine, theirs in _paired(f"input {name}", left, due):
            if name in problem.updates or not same_bits(theirs, originals[path]):
                updates.append((path, mine, theirs, originals[path]))
                got[name], wanted[name] = got.get(name, left), wanted.get(name, due)
            elif not same_bits(mine, theirs):
                raise Fault("INCORRECT_NUMERICAL", f"it overwrote {path}, which the reference leaves alone")
    if reference.checker:
        return _ask_checker(reference, dict(zip(problem.input_names, inputs, strict=True)), got, wanted)
    for path, mine, theirs in outputs:
        _check_values(path, mine, theirs, tolerance)
    for path, mine, theirs, before in updates:
        # An update often touches less than the share of elements that a tolerance forgives.
        touched = _numbers(theirs) != _numbers(before)
        _check_values(f"the update of {path}", _numbers(mine)[touched], _numbers(theirs)[touched], tolerance)
        exact = tolerance.model_copy(update={"matched_ratio": 1.0})
        _check_values(f"the rest of {path}", _numbers(mine)[~touched], _numbers(theirs)[~touched], exact)


def _ask_checker(reference: Reference, inputs: Any, outputs: Any, expected: Any) -> None:
    assert reference.checker
    try:
        answer = reference.checker(inputs, outputs, expected)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        answer = one_line(error)
    if isinstance(answer, str) or not (answer is None or answer):
        raise Fault("INCORRECT_NUMERICAL", f"the problem's checker refused it: {answer or 'no reason given'}")


def _paired(name: str, actual: Any, expected: Any) -> list[tuple[str, torch.Tensor, torch.Tensor]]:
    """Matching tensors, once structure, shapes and dtypes agree."""
    got, wanted, pairs = leaves(actual, name), leaves(expected, name), []
    if got.keys() != wanted.keys():
        raise Fault("INCORRECT_SHAPE", f"it gave {', '.join(got) or 'nothing'} in place of {', '.join(wanted)}"[:500])
    for path, theirs in wanted.items():
        mine = got[path]
        if any(value is None or isinstance(value, str) for value in (mine, theirs)):
            if not same_bits(mine, theirs):
                raise Fault("INCORRECT_SHAPE", f"{path} is a {type(mine).__name__}, unlike the reference's")
            continue
        if not isinstance(theirs, torch.Tensor):
            if name.startswith("input"):
                continue
            theirs = mine.new_tensor(theirs) if isinstance(mine, torch.Tensor) else torch.tensor(theirs).double()
        mine = mine if isinstance(mine, torch.Tensor) else theirs.new_tensor(mine)
        if mine.shape != theirs.shape:
            raise Fault("INCORRECT_SHAPE", f"{path} has shape {list(mine.shape)}, not {list(theirs.shape)}")
        if mine.dtype != theirs.dtype:
            raise Fault("INCORRECT_DTYPE", f"{path} has dtype {mine.dtype}, not {theirs.dtype}")
        pairs.append((path, mine, theirs.to(mine.device)))
    return pairs


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    """In a dtype that arithmetic and indexing accept."""
    if tensor.dtype == torch.float4_e2m1fn_x2:
        return tensor.view(torch.uint8)
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.bfloat16() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def _check_values(path: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> None:
    """SOL-ExecBench's rule."""
    actual, expected = _numbers(actual), _numbers(expected)
    wide = torch.float32 if actual.is_floating_point() and actual.itemsize <= 4 else torch.float64
    mine, theirs = actual.flatten(), expected.flatten()

    def describe(index: int) -> str:
        position = [int(axis) for axis in torch.unravel_index(torch.tensor(index), actual.shape or (1,))]
        return f"at {position} it is {mine[index].item():.6g}, and the reference has {theirs[index].item():.6g}"

    compared, missed, largest, worst = mine.numel(), 0, 0.0, (0.0, 0)
    for start in range(0, mine.numel(), CHUNK):
        a, e = mine[start : start + CHUNK].to(wide), theirs[start : start + CHUNK].to(wide)
        if tolerance.allow_negative_inf:
            agreed = a.isneginf() & e.isneginf()
            a, e, compared = a.masked_fill(agreed, 0), e.masked_fill(agreed, 0), compared - int(agreed.sum())
        error = (a - e).abs_()
        if not (top := error.max().item()) < torch.inf:
            index = start + int((~error.isfinite()).byte().argmax())
            raise Fault("INCORRECT_NUMERICAL", f"{path} is not finite: {describe(index)}")
        largest = max(largest, top)
        excess = error.sub_(e.abs().mul_(tolerance.rtol).add_(tolerance.atol))
        if (top := excess.max().item()) > 0:
            missed += int((excess > 0).sum())
            worst = max(worst, (top, start + int(excess.argmax())))
    if missed and 1 - missed / compared < tolerance.matched_ratio:
        limits = f"atol {tolerance.atol:g}, rtol {tolerance.rtol:g}"
        count = f"{missed} of {compared} elements"
        raise Fault("INCORRECT_NUMERICAL", f"{path} misses the tolerance ({limits}) on {count}: {describe(worst[1])}")
    if tolerance.error_cap is not None and largest > tolerance.error_cap:
        raise Fault("INCORRECT_NUMERICAL", f"{path} is off by {largest:.6g}, over the cap of {tolerance.error_cap:g}")
    if not mine.any() and theirs.any():
        raise Fault("INCORRECT_NUMERICAL", f"{path} is all zeros, and the reference's is not")
