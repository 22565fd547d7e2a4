"""Functions that call a `torch.library.custom_op` of a script or notebook."""

import sys

import pytest
import torch
from torch._library.custom_ops import OPDEF_TO_LIB, OPDEFS

from kernelarc.capture.serialize import serialize
from kernelarc.runtime.bridge import thawed
from tests.support.helpers import source
from tests.support.planning import plan

NOTEBOOK = """
    SCALE = {scale}

    @torch.library.custom_op("notebook::scaled", mutates_args=(), device_types="cpu")
    def scaled(x: torch.Tensor, offset: float = 0.0) -> torch.Tensor:
        return torch.from_numpy(x.numpy(force=True) * SCALE + offset)

    scaled.register_fake(lambda x, offset=0.0: torch.empty_like(x))
    scaled.register_autograd(lambda context, gradient: (scaled(gradient), None))
    scaled.register_autocast("cpu", torch.float16)

    @torch.library.custom_op("notebook::bump", mutates_args=["x"])
    def bump(x: torch.Tensor) -> None:
        x.copy_(torch.ops.notebook.scaled(x, 1.0))

    handle = {handle}

    def function(x):
        copy = x.detach().clone()
        bump(copy)
        return {call}(x) + copy
"""
WAYS = {
    "definition": ("None", "scaled"),
    "name": ("None", "torch.ops.notebook.scaled"),
    "overload": ("torch.ops.notebook.scaled.default", "handle"),
    "packet": ("torch.ops.notebook.scaled", "handle"),
    "namespace": ("torch.ops.notebook", "handle.scaled"),
}


def run_notebook(way="definition", scale=3, edit=("", "")):
    handle, call = WAYS[way]
    names = {"__name__": "__main__", "torch": torch}
    exec(source(NOTEBOOK.format(scale=scale, handle=handle, call=call)).replace(*edit), names)
    return names


def forget():
    """As in a new process."""
    for name in [name for name in OPDEF_TO_LIB if name.startswith("notebook::")]:
        OPDEF_TO_LIB.pop(name)._destroy()
        OPDEFS.pop(name, None)


def loaded(text):
    return eval(text.expression(), {"thawed": thawed})


@pytest.fixture(autouse=True)
def forgotten():
    yield
    forget()


@pytest.mark.parametrize("way", WAYS)
def test_a_copy_has_the_operator_with_its_gradient_and_its_fake(way):
    text = serialize(run_notebook(way, edit=("bump(copy)", "copy += 3"))["function"], "it")
    forget()
    copies = [loaded(text), loaded(text)]
    for function in copies:
        x = torch.ones(2, requires_grad=True)
        function(x).sum().backward()
        assert function(x).tolist() == [7, 7] and x.grad.tolist() == [3, 3]
        assert function(torch.ones(5, device="meta")).shape == (5,)
    with torch.autocast("cpu"):
        assert torch.ops.notebook.scaled(torch.ones(1)).dtype == torch.float16


def test_a_copy_needs_no_kernelarc_and_is_the_same_every_time():
    text = serialize(run_notebook()["function"], "it")
    assert serialize(run_notebook()["function"], "it") == text
    forget()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in sys.modules if name.startswith("kernelarc")]:
            patch.setitem(sys.modules, name, None)
        assert loaded(text)(torch.ones(1)) == 7


def test_the_users_own_operator_is_not_registered_again():
    names = run_notebook()
    copy = loaded(serialize(names["function"], "it"))
    names["SCALE"] = 5
    assert OPDEFS["notebook::scaled"] is names["scaled"]
    assert names["function"](torch.ones(1)) == copy(torch.ones(1)) == 11


def test_another_operator_of_the_same_name_is_refused():
    first, second = (serialize(run_notebook(scale=scale)["function"], "it") for scale in (3, 4))
    run_notebook(edit=("* SCALE", "/ SCALE"))
    with pytest.raises(ImportError, match="another operator named notebook::scaled"):
        loaded(first)
    forget()
    function = loaded(first)
    with pytest.raises(ImportError, match="another operator named notebook::"):
        loaded(second)
    assert function(torch.ones(1)) == 7


@pytest.mark.parametrize("move", ["inductor", "torch_compile"])
def test_a_kernel_calls_the_operator(move):
    names = run_notebook()
    del names["__name__"]  # or Dynamo looks for its globals in pytest's main module
    function = names["function"]
    x = torch.randn(4)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        kernel = plan(function, x).kernel({move: {}})
        assert torch.equal(kernel(x), function(x)) and not kernel.fallbacks
    assert kernel.interface.entries


def test_an_operator_may_have_two_handles():
    scaled = run_notebook()["scaled"]
    del torch.ops.notebook.scaled  # as torch does when it collects the definition of a cell that was run again
    x = torch.randn(4)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        planned = plan(lambda x: scaled(x.sin()) * 2, x)
        assert "torch.ops.notebook.scaled" in planned.reference.problem.reference
        assert torch.equal(planned.kernel()(x), scaled(x.sin()) * 2)
