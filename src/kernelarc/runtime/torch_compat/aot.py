"""Private names for symbolic sizes and AOTAutograd. This imports Dynamo, and no export carries it."""

from torch._dynamo.source import ConstantSource as ConstantSource
from torch._functorch.aot_autograd import aot_export_joint_simple as aot_export_joint_simple
from torch._functorch.partitioners import min_cut_rematerialization_partition as min_cut_rematerialization_partition
