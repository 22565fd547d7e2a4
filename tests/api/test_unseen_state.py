"""State that Dynamo's own guards miss, and arguments that a graph does not use."""

import functools
import os
import types

import pytest
import torch
from torch import nn
from torch.nn import functional

from kernelarc.capture.capture import Capture
from kernelarc.capture.serialize import serialize
from kernelarc.problem.model import Tolerance
from kernelarc.runtime import closed
from kernelarc.runtime.bridge import thawed
from tests.support.planning import plan

pytestmark = pytest.mark.filterwarnings("ignore:KernelArc runs the original")
SECRET = "made-up-value-of-a-token"
X = torch.linspace(-1, 2, 12).view(3, 4)


@pytest.fixture(autouse=True)
def uncompiled():
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize("name", ["zero", "zeros"])
def test_a_kernel_notices_the_sign_of_a_zero(name):
    settings = types.SimpleNamespace(zero=0.0, zeros=(0.0, 1.0))

    def function(x):
        return 1 / (x * settings.zero) + 1 / (x * settings.zeros[0])

    kernel = plan(lambda x: function(x).nan_to_num(7, 1, -1), X.abs() + 1).kernel()
    assert kernel(X.abs() + 1).eq(1).all() and not kernel.fallbacks
    setattr(settings, name, {"zero": -0.0, "zeros": (-0.0, 1.0)}[name])
    assert kernel(X.abs() + 1).eq(7).all()


def test_a_kernel_notices_a_global_that_shadows_a_builtin(monkeypatch):
    def function(x):
        return x * round(2.4)

    kernel = plan(function, X).kernel()
    assert torch.equal(kernel(X), X * 2) and not kernel.fallbacks
    monkeypatch.setitem(globals(), "round", lambda number: 5)
    assert torch.equal(kernel(X), X * 5)


def test_a_kernel_notices_what_was_absent():
    module = types.ModuleType("settings")
    table = {}
    layer = nn.Tanh()
    options = type("Options", (), {})()

    def function(x):
        total = float(os.getenv("SOME_GAIN", "1")) + getattr(module, "gain", 0) + hasattr(module, "more")
        try:
            total += table["gain"]
        except KeyError:
            total += 1
        try:
            total += options.gain
        except AttributeError:
            total += 1
        return layer(x) * total

    kernel = plan(function, X).kernel()
    changes = [
        lambda patch: patch.setenv("SOME_GAIN", "3"),
        lambda patch: patch.setitem(vars(module), "gain", 3),
        lambda patch: patch.setitem(vars(module), "more", 3),
        lambda patch: patch.setitem(table, "gain", 3),
        lambda patch: patch.setitem(vars(options), "gain", 3),
    ]
    for count, change in enumerate(changes, 1):
        kernel(X)
        with pytest.MonkeyPatch.context() as patch:
            change(patch)
            assert torch.equal(kernel(X), function(X)) and kernel.fallbacks == count
    kernel(X)
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output + 1):
        assert torch.equal(kernel(X), function(X))


def test_a_function_mode_acts_once():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {}) * (2 if function is torch.sin else 1)

    kernel = plan(lambda x: torch.sin(x) + 1, X).kernel()
    with Doubling():
        found = kernel(X)
    assert torch.equal(found, X.sin() * 2 + 1) and kernel.fallbacks == 1


def test_a_kernel_reads_what_a_cache_holds():
    noise = functools.cache(lambda size: torch.randn(size))
    factors = [2.0]
    factor = functools.cache(lambda: factors[0])

    def function(x):
        return x * noise(x.shape[1]) * factor()

    kernel = plan(function, X).kernel()
    noise(4).mul_(2)
    factors[0] = 3.0
    assert torch.equal(kernel(X), function(X)) and not kernel.fallbacks
    factor.cache_clear()
    assert torch.equal(kernel(X), X * noise(4) * 3) and kernel.fallbacks == 1


def test_a_cache_may_have_a_tensor_for_each_size():
    noise = functools.cache(lambda size: torch.randn(size, 1))

    def function(x):
        return noise(len(x)) * x.sin() + 1

    kernel = plan(function, X, dynamic={"batch": (2, 4)}).kernel()
    for x in (X, X[:2]):
        torch.testing.assert_close(kernel(x), function(x))


def test_a_replaced_function_of_torch_changes_a_whole_function_s_digest(monkeypatch):
    def function(x):
        return [functional.silu(row) for row in x]

    before = closed.digest(function)
    monkeypatch.setattr(functional, "silu", lambda x: x)
    assert closed.digest(function) != before


@pytest.mark.parametrize(
    "function",
    [
        lambda x, token, mode: x.sin() * 2 if token and mode == "a long name of a mode" else x,
        lambda x, token, mode: x.sin() * 2 + 1 if x.sum() > 0 else x,
    ],
)
def test_a_token_among_the_arguments_is_not_stored(function, tmp_path):
    capture = Capture(function, (X, SECRET, "a long name of a mode"))
    problem = capture.problem(tmp_path, Tolerance())
    assert SECRET not in problem.model_dump_json() + repr(capture.interface)


def test_a_check_gets_an_argument_that_the_graph_does_not_use(tmp_path):
    def check(inputs, found, expected):
        return f"{inputs['labels'].sum()} labels"

    reference = plan(lambda x, labels: x.sin() * 2, (X, torch.arange(3)), check=check).reference
    x, labels = reference.draw(reference.problem.workloads[0])
    results = {"returned value": reference.function(x, labels)}
    assert reference.checker({"x": x, "labels": labels}, results, results) == "3 labels"

    layer = nn.Tanh()
    capture = Capture(lambda x, labels: layer(x), (X, labels), options=["check"])
    capture.problem(tmp_path, Tolerance(), check)
    assert not capture.has_the_functions_signature  # so it is called on whole calls


def test_a_token_among_the_defaults_is_not_stored(tmp_path):
    problem = Capture(lambda x, token=SECRET: x.sin() * 2, X).problem(tmp_path, Tolerance(), None, lambda: X)
    assert SECRET not in problem.reference


def scaled_rows(x, *, rule):
    return x * 2 if x.sum() > 0 and rule.startswith("double") else x


def test_a_saved_copy_keeps_a_long_string_that_it_reads():
    function = functools.partial(scaled_rows, rule="double each row")
    assert torch.equal(thawed(*serialize(function, "it"))(X), function(X))


def test_a_saved_copy_that_lacks_something_is_no_reference(tmp_path):
    def function(x, **options):
        return scaled_rows(x, rule="".join(options.values()))

    capture = Capture(functools.partial(function, other="double each row"), X)
    capture.problem(tmp_path, Tolerance())
    assert not capture.interface.whole


def test_a_saved_copy_holds_a_cached_helper():
    @functools.cache
    def power(exponent):
        return 2 * power(exponent - 1) if exponent else 1

    assert thawed(*serialize(lambda x: x * power(3), "it"))(1) == 8


def test_a_hook_is_followed_before_a_graph_break_where_no_operator_ran():
    def function(x):
        y = first(x)
        torch._dynamo.graph_break()
        return y.sin() + 1

    first = nn.Identity()
    kernel = plan(function, X).kernel()
    assert torch.equal(kernel(X), function(X))
    first.register_forward_hook(lambda module, inputs, output: -output)
    assert torch.equal(kernel(X), (-X).sin() + 1)
