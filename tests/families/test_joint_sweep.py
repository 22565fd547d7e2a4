import pytest
import torch
from kernelarc.compiler.interpreter import run
from tests.support.backward_passes import CASES, assert_close, case, kernels, launched, rewritten

@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "sizes"), [(torch.float32, (1, 2, 2, 70, 139, 24)),(torch.bfloat16, (1, 2, 2, 24, 48, 16))])
def test_each(name, dtype, sizes, kernel_device):
    function, arguments = case(name, dtype, sizes, kernel_device)
    program = rewritten(function, arguments, kernel="joint")
    assert_close(launched(program, arguments), function(*arguments))
    assert_close(run(program, *arguments), function(*arguments))
    assert set(kernels(program)) <= {"split", "sweep_jointly"}
