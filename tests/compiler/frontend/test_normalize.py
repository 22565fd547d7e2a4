"""Spellings that the front end makes one."""

import pytest
import torch
import torch.nn.functional as F

from kernelarc.compiler import interpreter
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.ir import operation
from kernelarc.device.target import present_target


@pytest.mark.parametrize(
    ("pool", "is_a_mean"),
    [
        (lambda x: F.avg_pool2d(x, 1280, ceil_mode=True), True),
        (lambda x: F.avg_pool2d(x, (5, 7)), True),
        (lambda x: F.avg_pool1d(x[0], 7), True),
        (lambda x: F.avg_pool3d(x, (3, 5, 7)), True),
        (lambda x: F.avg_pool2d(x, 5), False),  # its one window leaves two columns out
        (lambda x: F.avg_pool2d(x, 7, padding=1), False),
        (lambda x: F.avg_pool2d(x, (5, 7), divisor_override=2), False),
    ],
)
def test_a_pool_whose_window_is_its_whole_input_is_a_mean(pool, is_a_mean):
    x = torch.randn(2, 3, 5, 7)
    program = trace(pool, [x], present_target(x.device), updates=False, varying=False)
    assert ("mean" in map(operation, program.nodes)) == is_a_mean
    torch.testing.assert_close(interpreter.run(program, x), pool(x))
