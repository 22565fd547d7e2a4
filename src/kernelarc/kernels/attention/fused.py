"""PyTorch's fused attention, on a chosen backend."""

from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def attention(*tensors: Any, backend: str, **options: Any) -> torch.Tensor:
    with sdpa_kernel(_BACKENDS[backend]):
        return torch.nn.functional.scaled_dot_product_attention(*tensors, **options)
