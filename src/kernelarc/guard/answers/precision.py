"""An answer's error against float64, as a multiple of the reference's own."""

import torch

from kernelarc.guard.answers import distance
from kernelarc.guard.answers.compare import Pair, Results
from kernelarc.guard.answers.oracle import Oracle, Question
from kernelarc.store.records import Precision

# In FP32 another order of summation alone can cost ten times the error, and the next format down costs a thousand.
FINE_ERROR, FINE_MULTIPLE, COARSE_MULTIPLE = 1e-5, 32, 4
_ROUNDING_RMS = 0.2  # of a format's epsilon


def measure_precision(oracle: Oracle, question: Question, actual: Results) -> Precision:
    pairs = [pair for pair in question.pairs(actual) if pair.expected.numel()]
    errors = [_largest_errors(pair, question.tolerance.atol) for pair in pairs]
    largest = {
        "max_absolute_error": max((absolute for absolute, _ in errors), default=0.0),
        "max_relative_error": max((relative for _, relative in errors), default=0.0),
    }
    found = []
    for pair in (pair for pair in pairs if pair.rounding):
        if not pair.expected.ndim and pair.expected.dtype == torch.float64 and torch.equal(pair.actual, pair.expected):
            continue  # a Python number, such as a flag
        # With a checker many answers are right; in float64 there is nothing finer to compare with.
        has_one_answer = not question.reference.checker and pair.expected.dtype != torch.float64
        exact = question.exactly(pair) if has_one_answer else None
        found.append(Precision() if exact is None else _compare(pair, exact, question.traits.selects))
        if exact is not None:
            oracle.demands_rounding(question, pair)
    return Precision.worst(found or [Precision(label="full", multiple=1.0)]).model_copy(update=largest)


def _compare(pair: Pair, exact: torch.Tensor, selects: bool) -> Precision:
    def error(tensor: torch.Tensor) -> float:
        found = distance.measure(tensor, exact)
        # Rows in which a near-tie fell the other way say nothing about arithmetic.
        whole, _ = found.without_worst(len(found.peaks) // 10 if selects else 0).figures()
        return max(whole, _ROUNDING_RMS * pair.rounding)

    own = error(pair.expected)
    multiple = error(pair.actual) / own
    is_full = multiple <= (FINE_MULTIPLE if own < FINE_ERROR else COARSE_MULTIPLE)
    return Precision(label="full" if is_full else "reduced", multiple=multiple, output=pair.path)


def _largest_errors(pair: Pair, atol: float) -> tuple[float, float]:
    """As SOL-ExecBench's traces have them."""
    error = (pair.actual.float() - pair.expected.float()).abs_().nan_to_num_(0, 0)
    return error.max().item(), error.div_(pair.expected.float().abs().clamp(min=atol)).nan_to_num_(0, 0).max().item()
