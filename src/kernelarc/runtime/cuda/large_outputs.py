"""The outputs that a CUDA graph can write straight into the caller's memory, such as a language model's logits."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch_compat import pools

_LEAST_BYTES = 10 << 20  # the allocator packs smaller tensors into shared segments
_MOST_SPARE_BYTES = 2 << 20  # the allocator rounds a segment up to a multiple of this
_BYTES_A_KERNEL = 2 << 20  # copying these takes as long as pointing one kernel elsewhere


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class LargeOutput:
    """It has a segment of the graph's pool to itself.

    Earlier kernels may have kept temporaries there. None reaches beyond a segment, so all of it moves as one.
    """

    def __init__(self, tensor: Tensor, segment_bytes: int) -> None:
        self.tensor = tensor
        self.segment = _bytes_of(pools.borrowed(tensor.data_ptr(), segment_bytes, tensor.device))
        self.most_kernels = tensor.nbytes // _BYTES_A_KERNEL  # that may use the segment, if moving it is to pay

    def new(self) -> Tensor:
        """Returns an empty tensor like it, with a segment's room."""
        like = self.tensor
        storage = torch.UntypedStorage(self.segment.nbytes, device=like.device)
        return like.new_empty(0).set_(storage, 0, like.shape, like.stride())

    def clear_spare_room(self, tensor: Tensor) -> None:
        """`torch.save` writes a whole storage, and the rest of this one holds whatever was there before."""
        if tensor.nbytes < self.segment.nbytes:
            _bytes_of(tensor.untyped_storage())[tensor.nbytes :].zero_()


def large_outputs(graph: torch.cuda.CUDAGraph, outputs: Sequence[Any]) -> list[LargeOutput]:
    tensors = {id(output): output for output in outputs if isinstance(output, Tensor) and output.is_cuda}.values()
    sharers = collections.Counter(tensor.untyped_storage().data_ptr() for tensor in tensors)
    large = {
        tensor.data_ptr(): tensor
        for tensor in tensors
        if tensor.untyped_storage().nbytes() == tensor.nbytes >= _LEAST_BYTES and sharers[tensor.data_ptr()] == 1
    }
    if not large or torch.cuda.get_allocator_backend() != "native":
        return []
    found = []
    for segment in torch.cuda.memory_snapshot(graph.pool(), include_traces=False):
        tensor = large.get(segment["address"])
        if tensor is None or segment["is_expandable"] or tuple(segment["segment_pool_id"]) != graph.pool():
            continue
        blocks_in_use = sum(block["state"] != "inactive" for block in segment["blocks"])
        if blocks_in_use == 1 and segment["total_size"] - tensor.nbytes < _MOST_SPARE_BYTES:
            found.append(LargeOutput(tensor, segment["total_size"]))
    return found
