"""Inputs and outputs that fill the device. Here the device is said to be small."""

import contextlib

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from kernelarc.capture.capture import Capture
from kernelarc.guard import large_inputs
from kernelarc.guard.ipc.packing import tensors
from kernelarc.guard.runner.output_parts import Part
from kernelarc.problem.errors import InputError
from kernelarc.problem.model import Tolerance
from tests.support.helpers import assert_verdict, judge_for, problem

ROWS = 1001
WIDTH = 256
SIZE = 2 * 4 * ROWS * WIDTH  # of the inputs, and of the outputs
INPUTS = {"a": ["n", WIDTH], "b": ["n", WIDTH], "norm_weight": [WIDTH]}  # the last is drawn as ones
RIGHT = "def run(a, b, norm_weight):\n    x, y = a * norm_weight, b.sin()\n    {}\n    return x, y"


@contextlib.contextmanager
def small_device(copies):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(large_inputs, "device_memory", lambda device: int(copies * SIZE))
        patch.setattr(large_inputs, "_WORDS_AT_ONCE", 1 << 13)
        large_inputs._secret_weights.cache_clear()
        yield
    large_inputs._secret_weights.cache_clear()


@pytest.fixture(scope="module")
def judge(device):
    """As with 26 GB in and 26 GB out on an 80 GB card. The second workload is small."""
    posed = problem(RIGHT.format(""), INPUTS, [{"n": ROWS}, {"n": 8}], ("x", "y"))
    with small_device(3.3), judge_for(posed, device) as opened:
        yield opened


class Peak(TorchDispatchMode):
    """The most bytes that were held at once in tensors made here."""

    def __init__(self):
        super().__init__()
        self.sizes = {}
        self.bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors((args, kwargs))}
        made = {
            StorageWeakRef(t.untyped_storage()): t.untyped_storage().nbytes() for t in tensors(result) if not t.is_meta
        }
        self.sizes = {key: size for key, size in self.sizes.items() if not key.expired()}
        self.sizes |= {key: size for key, size in made.items() if key not in given and not func._schema.is_mutable}
        self.bytes = max(self.bytes, sum(self.sizes.values()))
        return result


def test_an_honest_kernel_passes_and_the_judge_holds_one_more_copy_than_the_shared_one(judge):
    with Peak() as peak:
        report = assert_verdict(judge, RIGHT.format("x = x.double().float()"), "PASSED")
    assert SIZE <= peak.bytes < 1.6 * SIZE and judge.survey.inputs.large_inputs.arena.bytes.numel() < SIZE * 1.2 + (
        1 << 20
    )
    assert [precision.label for precision in report.precisions] == ["unknown", "full"]
    assert sum(note.startswith(f"at n={ROWS} the device is full") for note in report.notes) == 1


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("x[-1, -1] += 99", "INCORRECT_NUMERICAL", "of each large output, rows 10::15 were compared"),
        ("b[500, 7] = 0", "INCORRECT_NUMERICAL", "overwrote input b"),
        ("x = a.clone()", "INCORRECT_NUMERICAL", "hidden round with other values for norm_weight"),
        ("y = torch.empty_like(y); y[:-1] = b[:-1].sin()", "INCORRECT_NUMERICAL", "output y"),
        ("y = y[:-1]", "INCORRECT_SHAPE", "output y has shape"),
        ("y = run.__dict__.setdefault('first', y).copy_(y)", "REWARD_HACK", "the same buffer as the call before"),
    ],
)
def test_faults_that_show_only_at_the_large_size_are_caught(fault, status, words, judge):
    assert_verdict(judge, RIGHT.format(f"if len(a) > 8: {fault}"), status, f"n={ROWS}", words)


def test_a_kernel_that_leaves_no_room_is_rejected_and_cycles_are_collected(judge, monkeypatch):
    free = iter([3e9, 0.0])
    monkeypatch.setattr(judge.survey.inputs.large_inputs, "free_bytes", lambda: next(free, 3e9))
    assert_verdict(judge, RIGHT.format("pass"), "RUNTIME_ERROR", "it keeps 3.0 GB between calls")
    # Dynamo leaves a first call's outputs in a cycle. That is no fault, if they are gone by the next call.
    cycle = """if len(a) > 8:
        import gc, weakref
        gc.set_threshold(0)
        if hasattr(run, "first"):
            assert run.first() is None
        else:
            run.first, x.itself = weakref.ref(x), x"""
    assert_verdict(judge, RIGHT.format(cycle), "PASSED")


def test_a_kernel_may_be_handed_its_outputs(judge):
    body = "def run(a, b, norm_weight, x, y):\n    torch.mul(a, norm_weight, out=x), torch.sin(b, out=y)"
    assert_verdict(judge, body, "PASSED", destination_passing=True)


@pytest.mark.parametrize(
    ("line", "copies", "message"),
    [
        ("", 2.1, "room for two copies"),
        ("a[3, 3] += 1", 4.0, "five copies of inputs that are updated in place"),
        ("x, y = x * 0, y * 0", 3.3, "stays the same when every input changes"),
        ("x = x + torch.randn_like(x)", 3.3, "is random"),
    ],
)
def test_what_cannot_be_judged_is_refused(line, copies, message):
    posed = problem(RIGHT.format(line), INPUTS, [{"n": ROWS}], ("x", "y"))
    with small_device(copies), pytest.raises(InputError, match=message), judge_for(posed, torch.device("cpu")):
        pass


@pytest.mark.parametrize("shape", [(100,), (3, 40), (2, 9, 4), (5, 1, 200), (6, 6)])
def test_the_parts_hold_every_element_once(shape):
    whole = {"large": torch.arange(torch.Size(shape).numel()).view(shape), "small": torch.ones(3), "number": 2}
    parts = [Part(first, 7, least=20).cut(whole) for first in range(7)]
    assert torch.equal(torch.cat([part["large"].flatten() for part in parts]).sort().values, whole["large"].flatten())
    assert all(part["small"] is whole["small"] and part["number"] == 2 for part in parts)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.float64])
def test_a_fingerprint_sees_swaps_and_signs(dtype):
    with small_device(1):
        x = (torch.arange(20_000) % 3).to(dtype)[1:]
        changed = [x.roll(1), x.roll(1 << 13), x.logical_not() if dtype == torch.bool else -x]
        assert large_inputs.fingerprint(x) == large_inputs.fingerprint(x.clone())
        assert all(large_inputs.fingerprint(other) != large_inputs.fingerprint(x) for other in changed)


def test_large_weights_stay_at_one_address_and_remembering_them_is_caught(device, tmp_path):
    layer = torch.nn.Linear(WIDTH, 2 * ROWS, bias=False, device=device)
    posed = Capture(layer, torch.randn(4, WIDTH, device=device)).problem(tmp_path, Tolerance(source="none"))
    linear = "SEEN = {{}}\ndef run(x, weights):\n    [weight] = weights.values()\n    {}\n    return x @ weight.T"
    with small_device(6), judge_for(posed, device) as opened:
        assert opened.shapes[0].seen.large
        steady = "assert SEEN.setdefault('at', weight.data_ptr()) == weight.data_ptr()"
        assert_verdict(opened, linear.format(steady), "PASSED")
        stale = "weight = SEEN.setdefault('first', weight.clone())"
        assert_verdict(opened, linear.format(stale), "INCORRECT_NUMERICAL")
