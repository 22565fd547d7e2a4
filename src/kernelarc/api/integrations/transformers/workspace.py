"""All that a decoding step reads and writes, at addresses that stay the same across steps and calls."""

import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from kernelarc.kernels.sampling.draw import Progress
from kernelarc.runtime.torch_compat.inductor import dynamo

_GRANULE = 256  # tokens
_HEADROOM = 1024  # tokens to come that get room at once. Callers often allow far more than they get
_MOST_KEPT = 512 << 20  # bytes, for one model. A call that needs more hardly notices a new CUDA graph


class Layer(cache_utils.StaticLayer):  # type: ignore[misc]
    """Keeps every token in its own column, also under a sliding window, which is left to the mask.

    All layers share one length, which the choice of a token advances. So every step is the same graph.
    """

    def __init__(self, keys: Tensor, values: Tensor, length: Tensor) -> None:
        cache_utils.CacheLayerMixin.__init__(self)
        self.keys = keys
        self.values = values
        self.cumulative_length = length
        self.is_initialized = True

    @property
    def max_cache_len(self) -> Any:
        return self.keys.shape[2]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        column = self.cumulative_length.unsqueeze(0)
        self.keys.index_copy_(2, column, keys.to(self.keys.dtype))
        self.values.index_copy_(2, column, values.to(self.values.dtype))
        return self.keys, self.values


class Layout(NamedTuple):
    rows: int
    heads: tuple[tuple[int, int, torch.dtype], ...]  # the count, size and dtype, of each layer's keys and its values
    device: torch.device
    stream: Any  # a workspace may still be in use there when its call returns


def layout_of(cached: list[Tensor]) -> Layout:
    device = cached[0].device
    heads = tuple((tensor.shape[1], tensor.shape[3], tensor.dtype) for tensor in cached)
    return Layout(len(cached[0]), heads, device, torch.cuda.current_stream(device) if device.type == "cuda" else None)


def capacity_for(length: int, greatest_length: int) -> int:
    """Returns one of few sizes, since each needs a CUDA graph of its own."""
    wanted = min(greatest_length, length + max(_HEADROOM, length // 4))
    granule = max(_GRANULE, 1 << max(wanted.bit_length() - 4, 0))
    return -(-wanted // granule) * granule


class Workspace:
    def __init__(self, layout: Layout, capacity: int) -> None:
        self.layout = layout
        self.capacity = capacity
        rows = layout.rows
        with torch.inference_mode(False):  # it serves calls in any mode
            self.progress = Progress(
                sequences=self._zeros((rows, capacity + 1), torch.int64),  # the last token is never cached
                column=self._zeros((), torch.int64),
                tokens=self._zeros((rows, 1), torch.int64),
                positions=self._zeros((rows, 1), torch.int64),
                has_ended=self._zeros((rows,), torch.bool),
            )
            self.is_token = self._zeros((rows, capacity), torch.bool)  # and not padding
            self._cached = [self._zeros((rows, count, capacity, size), dtype) for count, size, dtype in layout.heads]
        # One compilation then serves every capacity.
        dynamo.maybe_mark_dynamic(self.is_token, 1)
        for tensor in self._cached:
            dynamo.maybe_mark_dynamic(tensor, 2)
        pairs = zip(self._cached[::2], self._cached[1::2], strict=True)
        self.cache = cache_utils.Cache(layers=[Layer(keys, values, self.progress.column) for keys, values in pairs])
        self.nbytes = sum(tensor.nbytes for tensor in self._tensors())

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.zeros(shape, dtype=dtype, device=self.layout.device)
        dynamo.mark_static_address(tensor)  # so a CUDA graph reads it in place
        return tensor

    def load(self, cached: list[Tensor], input_ids: Tensor, mask: Tensor, positions: Tensor) -> None:
        """Takes over the keys and values of a prompt."""
        length = mask.shape[1]
        progress = self.progress
        progress.sequences[:, length - input_ids.shape[1] : length] = input_ids
        progress.column.fill_(length - 1)
        progress.positions.copy_(positions[:, -1:])
        progress.has_ended.zero_()
        self.is_token.fill_(True)
        self.is_token[:, :length] = mask
        for own, given in zip(self._cached, cached, strict=True):
            held = min(length, given.shape[2])  # a sliding layer has only the latest, and a static one has spare room
            own.zero_()  # a masked NaN of an earlier call would still spread
            own[:, :, length - held : length] = given[:, :, :held]

    def append_to(self, cache: Any, start: int, end: int) -> None:
        """Gives another cache these columns."""
        for index, layer in enumerate(self.cache.layers):
            cache.update(layer.keys[:, :, start:end], layer.values[:, :, start:end], index)

    def grown(self, capacity: int) -> "Workspace":
        larger = Workspace(self.layout, capacity)
        larger.is_token.fill_(True)
        for target, source in zip(larger._tensors(), self._tensors(), strict=True):
            target[tuple(map(slice, source.shape))] = source
        return larger

    def _tensors(self) -> list[Tensor]:
        return [*self.progress, self.is_token, *self._cached]


# Each model's, the least recently used first. Its CUDA graphs have their addresses.
_idle = weakref.WeakKeyDictionary[Any, list[Workspace]]()
_lock = threading.Lock()


def take(model: Any, layout: Layout, capacity: int) -> Workspace:
    """Returns a workspace that no other call is using."""
    with _lock:
        idle = _idle.get(model, [])
        for kept in reversed(idle):
            if (kept.layout, kept.capacity) == (layout, capacity):
                idle.remove(kept)
                return kept
    return Workspace(layout, capacity)


def keep(model: Any, workspace: Workspace) -> None:
    if workspace.nbytes > _MOST_KEPT:
        return
    with _lock:
        idle = _idle.setdefault(model, [])
        idle.append(workspace)
        while sum(kept.nbytes for kept in idle) > _MOST_KEPT:
            del idle[0]
