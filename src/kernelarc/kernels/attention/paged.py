"""Causal attention of a ragged batch over a paged cache: chooses a kernel, by sizes alone. The host never waits."""

from torch import Tensor

from . import decoding_paged, latent_decoding, paged_hopper, paged_portable
from .paged_inputs import Call
from .paged_portable import Config

_LARGEST_SIZE = 256
_LARGEST_LATENT_SIZE = 512
_LARGEST_ROTARY = 128
_MOST_ROWS = 1 << 30  # rows and keys are counted in 32 bits
LATENT = Config(16, 32, 2, hopper=True)


def _can_count(q: Tensor, cache: Tensor, kv_indices: Tensor) -> bool:
    rows = q.shape[0] * q.shape[1]
    keys = max(len(kv_indices), len(cache)) * cache.shape[1]
    return max(rows, keys) < _MOST_ROWS


def covers(q: Tensor, k_cache: Tensor, kv_indices: Tensor) -> bool:
    return 0 < q.shape[2] <= _LARGEST_SIZE and _can_count(q, k_cache, kv_indices)


def covers_latent(q: Tensor, rotary_cache: Tensor, kv_indices: Tensor) -> bool:
    fits = 0 < q.shape[2] <= _LARGEST_LATENT_SIZE and 0 < rotary_cache.shape[2] <= _LARGEST_ROTARY
    return fits and _can_count(q, rotary_cache, kv_indices)


def usual_config(call: Call) -> Config:
    """It fits in 99 KB, as on any card since Ampere."""
    rows = call.q.shape[0] * call.group // max(call.requests, 1)  # of the average request
    hopper = rows > 64 or paged_hopper.has_few_keys(call) or paged_hopper.may_split(call)
    return Config(16 if rows <= 16 else 64, 64 if call.q.shape[2] <= 128 else 32, 2, hopper)


def _in_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _contiguous(integers: Tensor | None) -> Tensor | None:
    return None if integers is None else integers.contiguous()


def _scale(scale: float | Tensor | None, q: Tensor, size: int) -> float | Tensor:
    if scale is None:
        return float(size**-0.5)
    return scale.item() if isinstance(scale, Tensor) and scale.device != q.device else scale


def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    qo_indptr: Tensor | None,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    scale: float | Tensor | None = None,
    last_page_len: Tensor | None = None,
    *,
    natural_log: bool = False,
    config: Config | None = None,
) -> tuple[Tensor, Tensor]:
    """As `kernelarc.ops.paged_prefill`, for 16-bit heads that it `covers`."""
    call = Call(
        _in_rows(q),
        _in_rows(k_cache),
        _in_rows(v_cache),
        None,
        _contiguous(qo_indptr),
        kv_indptr.contiguous(),
        kv_indices.contiguous(),
        _contiguous(last_page_len),
        _scale(scale, q, q.shape[2]),
        natural_log,
    )
    if not q.numel():
        return call.empty_results()
    suits_decoding = decoding_paged.has_few_queries(call) and (qo_indptr is None or not paged_hopper.has_few_keys(call))
    if (config is None or config.hopper) and suits_decoding and decoding_paged.covers(call):
        return decoding_paged.attend(call)
    config = config or usual_config(call)
    if config.hopper and paged_hopper.covers(call):
        return paged_hopper.attend(call)
    return paged_portable.attend(call, config)


def latent_attention(
    q: Tensor,
    q_rotary: Tensor,
    cache: Tensor,
    rotary_cache: Tensor,
    qo_indptr: Tensor | None,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    scale: float | Tensor | None = None,
    last_page_len: Tensor | None = None,
    *,
    natural_log: bool = False,
    config: Config = LATENT,
) -> tuple[Tensor, Tensor]:
    """As `kernelarc.ops.latent_attention`, for 16-bit heads where `covers_latent` holds."""
    keys = _in_rows(cache).unsqueeze(2)
    call = Call(
        _in_rows(q),
        keys,
        keys,
        (_in_rows(q_rotary), _in_rows(rotary_cache).unsqueeze(2)),
        _contiguous(qo_indptr),
        kv_indptr.contiguous(),
        kv_indices.contiguous(),
        _contiguous(last_page_len),
        _scale(scale, q, q.shape[2] + q_rotary.shape[2]),
        natural_log,
    )
    if not q.numel():
        return call.empty_results()
    has_tiles = config.hopper and paged_hopper.covers(call)
    if config.hopper and latent_decoding.covers(call) and (latent_decoding.has_few_queries(call) or not has_tiles):
        return latent_decoding.attend(call)
    return paged_hopper.attend(call) if has_tiles else paged_portable.attend(call, config)
