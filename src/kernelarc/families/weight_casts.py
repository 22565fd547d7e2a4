"""The casts that autocast makes of weights and biases, without a launch for each."""

import operator
from collections.abc import Iterator

import torch
from torch.fx import Node

from kernelarc.compiler.effects import is_unknown
from kernelarc.compiler.ir import Kernel, aten, has_fixed_sizes, operation, tensor_argument, value
from kernelarc.compiler.move import Move
from kernelarc.compiler.patterns.products import as_product
from kernelarc.compiler.program import Program
from kernelarc.ops.casts import CAST_ALL
from kernelarc.problem.recipe import Knobs

_CAST_ALL = Kernel("kernels.casts", "cast_all", CAST_ALL, needs_gpu=False)
_MOST_BYTES = 32 << 20  # of one launch's results, which are held sooner than they were
_FEWEST = 3
_MOST = 64  # as many operands as an operator may have


def _is_stored(node: Node) -> bool:
    """Whether all its readers need it in memory, so that no compiler could fuse it into them."""

    def needs_memory(user: Node) -> bool:
        if operation(user) == "permute":
            return _is_stored(user)
        is_foreign = is_unknown(user) and not str(user.target).startswith("prims")
        return user.op == "output" or isinstance(user.target, Kernel) or is_foreign or as_product(user) is not None

    return all(map(needs_memory, node.users))


def _is_weight_cast(node: Node) -> bool:
    if node.target is not aten.to.dtype or tensor_argument(node, 0).op != "placeholder":
        return False
    source = value(tensor_argument(node, 0))
    is_narrowed = source.dtype == torch.float32 and value(node).dtype in (torch.float16, torch.bfloat16)
    return is_narrowed and has_fixed_sizes(node) and source.ndim > 0 and source.is_contiguous() and _is_stored(node)


def _groups(casts: list[Node]) -> Iterator[list[Node]]:
    group: list[Node] = []
    for cast in casts:
        is_full = len(group) == _MOST or sum(value(one).nbytes for one in (*group, cast)) > _MOST_BYTES
        if group and (is_full or value(cast).dtype != value(group[0]).dtype):
            yield group
            group = []
        group.append(cast)
    yield group


def _merge(program: Program, _: Knobs) -> bool:
    groups = [group for group in _groups(list(filter(_is_weight_cast, program.nodes))) if len(group) >= _FEWEST]
    for group in groups:
        likes = list(map(value, group))
        with program.before(group[0]):
            call = program.call(_CAST_ALL, [cast.args[0] for cast in group], likes[0].dtype, like=likes)  # type: ignore[arg-type]
            results = [program.call(operator.getitem, call, place) for place in range(len(group))]
        for cast, result in zip(group, results, strict=True):
            program.replace(cast, result)
    return bool(groups)


MERGE_CASTS = Move(
    "merge_casts",
    "the casts of FP32 weights and biases to 16 bits, many to a launch",
    _merge,
    runs_on=lambda target: target.is_gpu,
    strategy="scheduling",
)
