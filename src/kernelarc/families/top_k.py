"""`topk` along short rows, such as a router's scores, as one launch."""

from torch.fx import Node

from kernelarc.compiler.ir import Kernel, argument, aten, is_tensor, value
from kernelarc.compiler.move import Move
from kernelarc.compiler.patterns.products import DTYPES
from kernelarc.compiler.program import Program
from kernelarc.kernels.moe import expert_choice
from kernelarc.ops import experts as operators
from kernelarc.problem.recipe import Knobs

TOP_K = Kernel("kernels.moe.expert_choice", "top_k", operators.TOP_K)


def has_fixed_width(node: Node) -> bool:
    return is_tensor(node) and value(node).ndim > 0 and isinstance(value(node).shape[-1], int)


def is_short_top_k(node: Node) -> bool:
    if node.target is not aten.topk.default or not has_fixed_width(source := node.all_input_nodes[0]):
        return False
    scores = value(source)
    choices = argument(node, "k")
    is_small = isinstance(choices, int) and 0 < choices <= expert_choice.MOST_CHOICES
    is_usual = argument(node, "largest") and argument(node, "dim") in (-1, scores.ndim - 1)
    return is_small and is_usual and scores.shape[-1] <= expert_choice.MOST_SCORES and scores.dtype in DTYPES


def use_kernel(program: Program, node: Node) -> None:
    with program.before(node):
        call = program.call(TOP_K, node.all_input_nodes[0], argument(node, "k"), argument(node, "sorted"))
    node.replace_all_uses_with(call)


def _shows_a_sort_of_ties(node: Node) -> bool:
    """PyTorch's sort after the choice is not stable, so no other kernel gives equal scores' indices in its order."""
    uses_indices = any(result.args[1] == 1 and result.users for result in node.users)
    return uses_indices and argument(node, "sorted") and argument(node, "k") > 1


def _use_kernels(program: Program, knobs: Knobs) -> bool:
    found = [node for node in program.nodes if is_short_top_k(node) and not _shows_a_sort_of_ties(node)]
    for node in found:
        use_kernel(program, node)
    program.prune()
    return bool(found)


SHORT_TOP_K = Move(
    "top_k",
    "the largest few of each short row in one launch, in PyTorch's order",
    _use_kernels,
    runs_on=lambda target: target.has_bf16_cores,
    strategy="fusion",
)
