"""How often the launches of attention's backward pass read or write each [queries, keys] tensor."""

import collections
import operator

import pytest
import torch

from kernelarc.compiler.effects import may_alias
from kernelarc.compiler.ir import Kernel, is_tensor, value
from tests.support.backward_passes import CASES, case, rewritten

BF16 = torch.bfloat16
FP32 = torch.float32
RESULTS = {"dropped_in_fp32": 1, "biased_einsum": 2}  # of that shape: dS, and its sum over the batch


def sizes(queries, keys, head=16):
    return 1, 2, 1, queries, keys, head


def is_square(node, shape):
    return is_tensor(node) and tuple(value(node).shape[-2:]) in (shape, shape[::-1])


def is_view(node):
    return node.op == "call_function" and node.target is not operator.getitem and may_alias(node)


def owner(node):
    """A slice counts as a tensor of its own."""
    return owner(node.args[0]) if is_view(node) and node.target is not torch.ops.aten.slice.Tensor else node


def reads_of(call):
    """Yields a tensor once for each loop that reads it."""
    if not isinstance(call.target, Kernel) or call.target.name not in ("sweep", "sweep_jointly"):
        yield from (
            call.args[1] if isinstance(call.target, Kernel) and call.target.name == "run" else call.all_input_nodes
        )
        return
    code, inputs, _, _, accesses, *_ = call.args
    for loop in code.value.source.split("for index in")[1:]:
        body = loop[: loop.index("\n    end = ")] if "\n    end = " in loop else loop
        yield from (inputs[index] for place, (index, *_) in enumerate(accesses) if f"load(tensor{place}," in body)


def traffic(program, shape):
    """Returns the most reads of one such tensor, and the number that it writes."""
    calls = [node for node in program.nodes if node.op == "call_function" and not is_view(node)]
    reads = collections.Counter(owner(node) for call in calls for node in reads_of(call) if is_square(node, shape))
    return max(reads.values(), default=0), sum(is_square(call, shape) for call in calls)


def counted(name, dtype, size, **knobs):
    program = rewritten(*case(name, dtype, size), **knobs)
    reads, writes = traffic(program, size[3:5])
    return reads, writes - RESULTS.get(name, 0)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_one_pass_reads_each_once_and_writes_only_results(name, dtype):
    reads, writes = counted(name, dtype, sizes(72, 200), kernel="one_pass")
    assert reads <= 1
    assert writes == 0


@pytest.mark.parametrize(
    "name",
    [
        "saved",
        "dropped_in_fp32",
        "as_autograd_writes_it",
        "in_place",
        "cast_up",
        "with_a_wide_gradient",
        "masked_with_dropout",
        "biased_with_the_output",
        "biased_einsum",
    ],
)
@pytest.mark.parametrize("keys", [40, 200, 4096])
def test_so_does_the_default_plan_for_16_bit_inputs(name, keys):
    sweeps_are_quicker = (name, keys) == ("dropped_in_fp32", 40)  # which has neither dQ nor dK
    assert counted(name, BF16, sizes(72, keys), kernel="auto") == (2 if sweeps_are_quicker else 1, 0)


def test_saved_weights_may_have_more_keys():
    assert counted("saved", BF16, sizes(72, 8192), kernel="auto") == (1, 0)
    assert counted("saved", BF16, sizes(72, 16384), kernel="one_pass") == (1, 0)


@pytest.mark.parametrize("name", ["causal", "capped_and_causal", "windowed_in_fp32"])
def test_a_constant_mask_needs_no_such_tensor(name):
    assert counted(name, BF16, sizes(72, 200), kernel="auto") == (0, 0)
    assert counted(name, FP32, sizes(72, 200), keeps_products=False) == (0, 0)


def test_the_count_sees_what_the_sweeps_do():
    assert counted("saved", BF16, sizes(72, 200)) == (3, 0)
    assert counted("capped_and_causal", FP32, sizes(72, 200))[1] == 2
