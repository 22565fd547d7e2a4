"""An answer's error against float64, as a multiple of the reference's own."""

import torch

from kernelarc.guard.correctness import accuracy, compare, distance
from kernelarc.guard.correctness.compare import Pair, Results
from kernelarc.guard.correctness.oracle import Oracle, Question
from kernelarc.guard.fault import Fault
from kernelarc.store.records import Precision

# In FP32 another order of summation alone can cost ten times the error, and the next format down costs a thousand.
FINE_ERROR = 1e-5
FINE_MULTIPLE = 32
COARSE_MULTIPLE = 4
_ROUNDING_RMS = 0.2  # of a format's epsilon
_FULL = Precision(label="full", multiple=1.0)


def measure_precision(oracle: Oracle, question: Question, actual: Results) -> Precision:
    pairs = [pair for pair in question.pairs(actual) if pair.expected.numel() and not pair.is_left_alone]
    errors = [_largest_errors(pair, question.tolerance.atol) for pair in pairs]
    largest = {
        "max_absolute_error": max((absolute for absolute, _ in errors), default=0.0),
        "max_relative_error": max((relative for _, relative in errors), default=0.0),
    }
    try:
        found = question.reference.with_room(lambda: [_precision(oracle, question, pair) for pair in pairs])
    except torch.OutOfMemoryError:
        question.go_without_float64()
        found = [Precision()]
    return Precision.worst([each for each in found if each is not _FULL] or [_FULL]).model_copy(update=largest)


def _precision(oracle: Oracle, question: Question, pair: Pair) -> Precision:
    if not pair.rounding:
        return _FULL if question.reference.checker else _of_integers(question, pair)
    is_float64 = pair.expected.dtype == torch.float64
    if is_float64 and not pair.expected.ndim and torch.equal(pair.actual, pair.expected):
        return _FULL  # a Python number, such as a flag
    if question.reference.checker or (exact := pair.of(question.exact)) is None:
        return Precision()  # with a checker, many answers are right
    if question.tolerance.source != "none":
        oracle.demands_rounding(question, pair)
    if is_float64 and compare.same_bits(exact, pair.expected):
        # Nothing is finer than the reference, so its distance from its own reordered sums stands for its error.
        return _compare(pair, pair.expected, pair.of(question.reordered), question.traits.selects)
    return _compare(pair, exact, pair.expected, question.traits.selects)


def _of_integers(question: Question, pair: Pair) -> Precision:
    try:
        accuracy.require_equal_but_for_ties([pair], question)
    except Fault:
        return Precision(label="reduced", output=pair.path)
    return _FULL


def _compare(pair: Pair, exact: torch.Tensor, own_answer: torch.Tensor | None, selects: bool) -> Precision:
    def error(tensor: torch.Tensor) -> float:
        found = distance.measure(tensor, exact)
        # Rows in which a near-tie fell the other way say nothing about arithmetic.
        whole, _ = found.without_worst(len(found.peaks) // 10 if selects else 0).figures()
        return max(whole, _ROUNDING_RMS * pair.rounding)

    own = error(exact if own_answer is None else own_answer)
    multiple = error(pair.actual) / own
    is_full = multiple <= (FINE_MULTIPLE if own < FINE_ERROR else COARSE_MULTIPLE)
    return Precision(label="full" if is_full else "reduced", multiple=multiple, output=pair.path)


def _largest_errors(pair: Pair, atol: float) -> tuple[float, float]:
    """As SOL-ExecBench's traces have them."""
    absolute = 0.0
    relative = 0.0
    chunks = [tensor.flatten().split(compare.CHUNK) for tensor in (pair.actual, pair.expected)]
    for actual, expected in zip(*chunks, strict=True):
        error = (actual.float() - expected.float()).abs_().nan_to_num_(0, 0)
        absolute = max(absolute, error.max().item())
        relative = max(relative, error.div_(expected.float().abs().clamp(min=atol)).nan_to_num_(0, 0).max().item())
    return absolute, relative
