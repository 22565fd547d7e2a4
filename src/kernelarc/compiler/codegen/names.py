"""Names for a plan's values: after the module whose weights made them, and else after their operator."""

import collections
import itertools
import keyword
import operator
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch.fx import Node

from kernelarc.compiler.codegen.bundle import KERNEL_MODULES
from kernelarc.compiler.effects import is_unknown, may_alias
from kernelarc.compiler.ir import Kernel, is_size, operation, tensor_argument, value

Words = tuple[str, ...]
_LONGEST = 40  # characters in a name that is made of words
_RESERVED = {"torch", "aten", "F", "functools", "reference", "device", "signature", "graphed", "run", "cublaslt"}
_RESERVED |= {"plan", "outputs", "PLANS", "TUNED_ON", "backward", "forward", "untuned", "differentiable", "overlap"}
_RESERVED |= {"WARM_UP", "WarmUp", "Dispatcher", "Bucket", "described", "substitute", "laid_out", "compiled", "range"}
_RESERVED |= {"compiled_ahead", "graphed_with_state", "graphed_with_updates", "branches", "Branches", *KERNEL_MODULES}
_GLOBAL_PREFIXES = ("plan_", "epilogue_", "start_")
_COMMONPLACE = {"add", "sub", "mul", "to", "clone", "contiguous"}


def unique_name(wish: str, taken: set[str], number: int = 0) -> str:
    """It tries the suffixes from `number` on."""
    stem = wish if wish.isidentifier() and wish.isascii() and not wish.startswith(_GLOBAL_PREFIXES) else "value"
    name = f"{stem}_{number}" if number else stem
    while name in taken or name in _RESERVED or keyword.iskeyword(name):
        number += 1
        name = f"{stem}_{number}"
    taken.add(name)
    return name


def operator_name(node: Node) -> str:
    if isinstance(node.target, Kernel):
        name = node.target.name
    elif is_unknown(node):
        name = str(node.target).split(".")[1]
    else:
        name = operation(node) or "part"
    return name.strip("_").replace("scaled_dot_product_", "")[:_LONGEST]


def run_name(run: Sequence[Node]) -> str:
    """Returns the last two operators that say something about it."""
    names = [operator_name(node) for node in run if not may_alias(node)] or [operator_name(run[-1])]
    telling = [name for name in dict.fromkeys(names) if name not in _COMMONPLACE and not keyword.iskeyword(name)]
    return "_".join(telling[-2:] or names[-1:])


def words_of(text: str) -> Words:
    """Returns the parts of a dotted path, in snake case."""
    parts = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text).lower().split(".")
    return tuple(re.sub(r"[^a-z0-9]+", "_", part).strip("_") for part in parts if part != "self")


def common_start(paths: Iterable[Words]) -> Words:
    start = []
    for words in zip(*paths, strict=False):
        if len(set(words)) > 1:
            break
        start.append(words[0])
    return tuple(start)


def _within_its_layer(path: Words) -> Words:
    """Returns its last words that no number divides."""
    groups = [tuple(words) for is_word, words in itertools.groupby(path, lambda word: word[:1].isalpha()) if is_word]
    return groups[-1] if groups else ("layer",)


def short_names(paths: Iterable[Words], fewest: int = 1) -> dict[Words, str]:
    """Returns for each path the fewest of its last words that tell it from the others."""
    plain = {path: _within_its_layer(path) for path in paths}
    distinct = set(plain.values())
    shared = len(common_start(distinct))
    ends = collections.Counter(words[start:] for words in distinct for start in range(len(words)))
    names = {}
    for words in distinct:
        start = max(len(words) - fewest, 0)
        while start > shared and ends[words[start:]] > 1 and len("_".join(words[start - 1 :])) <= _LONGEST:
            start -= 1
        names[words] = "_".join(words[start:])[:_LONGEST]
    return {path: names[words] for path, words in plain.items()}


class Origin(NamedTuple):
    """Where a value comes from: a module, or else an operator."""

    module: Words
    operator: str = ""
    source: Node | None = None  # the operand that it is only a new form of


def origins_of(nodes: Sequence[Node]) -> dict[Node, Origin]:
    """Returns the origin of each call's result. A weight's key in its dict is taken for its path in the model."""
    weights: dict[Node, Words] = {}  # and what is computed from weights alone
    origins: dict[Node, Origin] = {}

    def modules_read_by(call: Node) -> list[Words]:
        return list(dict.fromkeys(weights[operand] for operand in call.all_input_nodes if operand in weights))

    def module_of(call: Node) -> Words:
        if call.target is operator.getitem and isinstance((kernel := tensor_argument(call, 0)).target, Kernel):
            modules = modules_read_by(kernel)  # it may give one result for each
            return modules[int(str(call.args[1]))] if len(modules) == len(kernel.users) == len(value(kernel)) else ()
        modules = modules_read_by(call)
        around = common_start(modules)
        return modules[0] if around and around[-1].isdigit() else around

    for node in nodes:
        operands = [operand for operand in node.all_input_nodes if not is_size(operand)]
        if node.op == "placeholder":
            if module := words_of(str(getattr(node.meta["path"][-1], "key", "")))[:-1]:
                weights[node] = module
        elif operands and all(operand in weights for operand in operands):
            weights[node] = common_start(modules_read_by(node))
        elif module := module_of(node):
            origins[node] = Origin(module)
        elif source := next((one for one in operands if one in origins and _passes_on(node, origins[one])), None):
            origins[node] = origins[source]._replace(source=source)
        elif operation(node) not in _COMMONPLACE and not (operation(node) and may_alias(node)):
            origins[node] = Origin((), operator_name(node))
    return origins


def _passes_on(call: Node, origin: Origin) -> bool:
    """Whether its result may go by the name of an operand. A module's name says more, and so it goes further."""
    name = operation(call)
    if origin.module:
        return name in _COMMONPLACE or bool(name and may_alias(call))
    return name in ("to", "clone", "mul") and len(call.all_input_nodes) == 1
