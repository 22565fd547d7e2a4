"""Operators for Inductor's code to call. With no gradient and no checks, they take a third of the usual time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from kernelarc.runtime.torch_compat.core import OpOverload
from kernelarc.runtime.torch_compat.operators import custom_operators, declaration_of, kernels_of

NAMESPACE = "kernelarc_passes"
_LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")


def lean_operator(
    name: str, schema: str, tags: Sequence[torch.Tag], run: Callable[..., Any], fake: Callable[..., Any]
) -> OpOverload:
    _LIBRARY.define(name + schema, tags=tags)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    operator: OpOverload = getattr(getattr(torch.ops, NAMESPACE), name).default
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    return operator


@functools.cache
def _twin(operator: OpOverload) -> OpOverload:
    definition = custom_operators().get(operator.name())
    if definition is None or declaration_of(definition)["mutates_args"] or list(kernels_of(definition)) != [None]:
        return operator
    name = operator.name().partition("::")[2]
    schema = declaration_of(definition)["schema"]
    return lean_operator(name, schema, operator.tags, kernels_of(definition)[None], functools.partial(operator))


def use_lean_twins(module: GraphModule) -> None:
    """Replaces our own operators in a pass, which autograd has finished with."""
    for node in module.graph.nodes:
        if isinstance(node.target, OpOverload) and node.target.namespace == "kernelarc":
            node.target = _twin(node.target)
    module.recompile()
