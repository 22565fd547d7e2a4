"""A call that is written as people write it is the same call."""

import pytest
import torch
import torch.nn.functional as F

from kernelarc.compiler.codegen.expressions import FUNCTIONS, METHODS, ExpressionWriter

aten = torch.ops.aten
CPU = torch.device("cpu")
BY_TYPE = {
    "Tensor": torch.ones(2),
    "List[Tensor]": [torch.ones(2)],
    "List[int]": [1, 2],
    "int": 1,
    "number": 0.5,
    "float": 0.5,
    "bool": False,
    "str": "none",
}
BY_NAME = {"dtype": torch.float32, "layout": torch.strided, "device": CPU, "memory_format": torch.contiguous_format}


def written(target, *args, **kwargs):
    """Returns the call as source, and the names that this reads."""
    graph = torch.fx.Graph()
    scope = {"torch": torch, "F": F, "aten": aten, "device": CPU}
    names = {}

    def operand(item):
        if not isinstance(item, torch.Tensor):
            return item
        node = graph.placeholder(f"x{len(names)}")
        node.meta["val"] = scope[node.name] = item
        names[node] = node.name
        return node

    node = graph.call_function(target, *torch.fx.node.map_aggregate((args, kwargs), operand))
    return ExpressionWriter(names, CPU).call(node), scope


class ParsedOnly(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func.__name__


def test_the_python_form_takes_every_argument_of_its_overload():
    for target in [*METHODS, *FUNCTIONS]:
        args = []
        kwargs = {}
        for declared in target._schema.arguments:
            kind = str(declared.type).removeprefix("Optional[")
            sample = BY_NAME.get(declared.name) or BY_TYPE.get(kind, BY_TYPE.get(kind[:-1]))
            assert sample is not None, (target, declared.name)
            if declared.kwarg_only:
                kwargs[declared.name] = sample
            else:
                args.append(sample)
        source, scope = written(target, *args, **kwargs)
        with ParsedOnly():
            assert eval(source, scope) in (target.overloadpacket.__name__, "__matmul__"), source


X = torch.arange(24.0).view(2, 3, 4)


@pytest.mark.parametrize(
    ("target", "args", "kwargs"),
    [
        (aten.einsum.default, ("abc,abc,abc->a", [X, X, X]), {"path": [0, 1, 0, 1]}),
        (aten.to.dtype, (X, torch.float16, False, True, torch.contiguous_format), {}),
        (aten.to.device, (X, CPU, torch.float16, False, True), {}),
        (aten.sub.Scalar, (X, 2, 3), {}),
        (aten.pow.Scalar, (2, X), {}),
        (aten.slice.Tensor, (X,), {}),
        (aten.slice.Tensor, (X, 2, 1, 2**63 - 1, 2), {}),
        (aten.slice.Tensor, (X, -1, 0, 0), {}),
        (aten.slice.Tensor, (X, -2, -2, None), {}),
        (aten.select.int, (X, 1, 0), {}),
        (aten.select.int, (X, -1, -2), {}),
    ],
)
def test_a_written_call_gives_the_operator_s_result(target, args, kwargs):
    torch.testing.assert_close(eval(*written(target, *args, **kwargs)), target(*args, **kwargs), rtol=0, atol=0)
