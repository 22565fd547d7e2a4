"""The epilogues of FP32 products that the FP32 kernels have: the usual stages, and then perhaps a cast to 16 bits."""

import torch

from kernelarc.compiler.ir import aten, tensor_argument, value
from kernelarc.compiler.patterns.epilogues import Epilogue
from kernelarc.compiler.patterns.stages import Stages


def fp32_stages(epilogue: Epilogue) -> Stages | None:
    """Returns those before the cast, if it ends in one."""
    last = epilogue.last
    before = tensor_argument(last, 0) if last.target is aten.to.dtype else last
    return epilogue.known.get(before) if value(before).dtype == torch.float32 else None


def fits_the_fp32_kernels(epilogue: Epilogue) -> bool:
    if value(epilogue.products[0].node).dtype != torch.float32:
        return False
    stages = fp32_stages(epilogue)
    return not stages.norm if stages else not epilogue.steps
