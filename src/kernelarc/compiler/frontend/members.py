"""Traces a loop over a batch of FP4 products in one turn, however long it is. problem/fp4.py marks such loops.

    for b in _each_member(count):                  out.copy_(f(x))
        out[b] = f(x[b])

The body is traced for the first member, between two calls that mark where it begins and ends. `widen` then gives
each call between those the batch as its first axis.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from kernelarc.compiler.frontend.batching_rules import batched, operands
from kernelarc.compiler.ir import Untraceable, aten, tensor_argument
from kernelarc.compiler.program import Program
from kernelarc.problem.fp4 import EACH_MEMBER

_BEGINNING = aten.select_copy.int
_END = aten.expand_copy.default
_IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")}


def _refuse(*_: Any) -> NoReturn:
    raise Untraceable("the turns of its loop over a batch are not alike")


class _Member:
    """The loop's variable. It is no number, so it can only index a tensor."""

    def __init__(self, count: int) -> None:
        self.count = count

    __bool__ = __eq__ = __ne__ = __hash__ = __str__ = __format__ = _refuse


class Loops(TorchFunctionMode):
    def __init__(self, joins: bool = True) -> None:
        super().__init__()
        self._joins = joins
        self.has_joined = False
        self._member: _Member | None = None
        self._read: list[Any] = []  # the storages of that loop
        self._written: list[Any] = []

    def __enter__(self) -> "Loops":
        self._member = None  # an earlier attempt may have ended within a loop
        super().__enter__()
        return self

    def _turns(self, count: int) -> Iterator[_Member]:
        self.has_joined = True
        self._member = _Member(count)
        self._read = []
        self._written = []
        yield self._member
        self._member = None
        if any(read is written for read in self._read for written in self._written):
            _refuse()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if self._joins and name.startswith(("select_copy", "expand_copy")):  # `widen` would take them for marks
            self.has_joined = True
            _refuse()
        if self._member is None:
            is_joined = name == EACH_MEMBER and self._joins and type(args[0]) is int and args[0] > 1
            return self._turns(args[0]) if is_joined else function(*args, **kwargs)
        if name == "__setitem__":
            target = self._of_all(*args[:2])
            self._written.append(target.untyped_storage())
            if args[2].shape != target.shape[1:]:
                _refuse()
            target.copy_(_END(args[2], target.shape))
            return None
        if name in _IN_PLACE or "out" in kwargs or "rand" in name or (name.endswith("_") and not name.endswith("__")):
            _refuse()
        self._read += [given.untyped_storage() for given in args if isinstance(given, Tensor)]
        if name == "__getitem__" and any(part is self._member for part in _parts(args[1])):
            return _BEGINNING(self._of_all(*args), 0, 0)
        return function(*args, **kwargs)

    def _of_all(self, tensor: Tensor, index: Any) -> Tensor:
        """Returns `tensor[index]` for all members, along a first axis."""
        parts = _parts(index)
        places = [at for at, part in enumerate(parts) if part is self._member]
        is_plain = all(part is self._member or part is Ellipsis or type(part) is slice for part in parts)
        if self._member is None or len(places) != 1 or not is_plain:
            _refuse()
        [at] = places
        axis = at - len(parts) + tensor.ndim if any(part is Ellipsis for part in parts[:at]) else at
        if tensor.shape[axis] != self._member.count:
            _refuse()
        sliced = tensor[(*parts[:at], slice(None), *parts[at + 1 :])]
        return sliced.permute(axis, *(other for other in range(tensor.ndim) if other != axis))


def _parts(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def widen(program: Program) -> None:
    """Raises Untraceable if a loop's body has a call that this cannot give a batch."""
    wide: dict[Node, Node] = {}
    for node in program.nodes:
        if node.target is _BEGINNING:
            wide[node] = tensor_argument(node, 0)
        elif node.target is _END:
            if node.args[0] not in wide:
                _refuse()
            node.replace_all_uses_with(wide[tensor_argument(node, 0)])
        elif any(operand in wide for operand in node.all_input_nodes):
            with program.before(node):
                wide[node] = batched(program, node, list(map(wide.get, operands(node)))) or _refuse()
    program.prune()
