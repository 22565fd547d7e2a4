"""Private names for symbolic sizes and AOTAutograd. This imports Dynamo, and no export carries it."""

import contextlib

from torch._dynamo.source import ConstantSource as ConstantSource
from torch._functorch import config
from torch._functorch.aot_autograd import aot_export_joint_simple as aot_export_joint_simple
from torch._functorch.partitioners import min_cut_rematerialization_partition as min_cut_rematerialization_partition


def saving(share: float | None) -> contextlib.AbstractContextManager[None]:
    """In this block the partitioner saves only that share of the activations, and recomputes the rest."""
    return contextlib.nullcontext() if share is None else config.patch(activation_memory_budget=share)
