"""One call of paged attention, as each of its kernels takes it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..cuda.hopper import is_in_units

UNIT = 8  # numbers that are copied at once
_MOST_UNITS = (1 << 32) - 1


class Call(NamedTuple):
    """Latent attention has one KV head, whose keys are also its values, and `rotary` columns beside them."""

    q: Tensor
    k: Tensor
    v: Tensor
    rotary: tuple[Tensor, Tensor] | None  # of the queries, and of the keys
    qo_indptr: Tensor | None
    kv_indptr: Tensor
    kv_indices: Tensor | None  # None lists the pages in order, for the kernels of paged_hopper.py
    last_page_len: Tensor | None
    scale: float | Tensor
    natural_log: bool
    is_causal: bool = True  # only tiles on Hopper can do without

    @property
    def requests(self) -> int:
        return self.kv_indptr.shape[0] - 1

    @property
    def listed(self) -> int:
        pages = self.k.shape[0]
        return self.kv_indices.shape[0] if pages and self.kv_indices is not None else pages

    @property
    def keys(self) -> int:
        """Of all requests together, at most."""
        return self.listed * self.k.shape[1]

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k.shape[2]

    @property
    def rotary_size(self) -> int:
        return self.rotary[0].shape[2] if self.rotary else 0

    def integers(self) -> tuple[torch.dtype, list[Tensor | None]]:
        """Returns one type, and in it both offsets, the pages and the last pages' lengths."""
        given = (self.qo_indptr, self.kv_indptr, self.kv_indices, self.last_page_len)
        index = torch.int32 if all(x is None or x.dtype == torch.int32 for x in given) else torch.int64
        return index, [x if x is None or x.dtype == index else x.to(index) for x in given]

    def is_addressable(self) -> bool:
        """Whether its rows can be read in units, which can be counted in 32 bits."""
        return all(map(_is_addressable, (self.q, self.k, self.v, *(self.rotary or ()))))

    def empty_results(self) -> tuple[Tensor, Tensor]:
        return self.q.new_empty(self.q.shape), self.q.new_empty(self.q.shape[:2], dtype=torch.float32)


def _is_addressable(tensor: Tensor) -> bool:
    reach = sum(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return is_in_units(tensor) and reach < UNIT * _MOST_UNITS
