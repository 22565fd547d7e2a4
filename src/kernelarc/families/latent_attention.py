"""A reference with the signature of paged multi-head latent attention as one call of that kernel."""

from typing import Any

from torch import Tensor

from kernelarc.compiler.ir import Kernel
from kernelarc.compiler.patterns.binding import Family, Reading, bound_move
from kernelarc.kernels.attention import paged
from kernelarc.ops import latent as operators
from kernelarc.ops.attention import empty_paged_results
from kernelarc.ops.dispatch import HALVES


def _shapes(scale: float | Tensor | None, **tensors: Any) -> tuple[Tensor, Tensor]:
    operators.check_latent(**tensors)
    q = tensors["q"]
    if q.dtype not in HALVES or not paged.covers_latent(q, tensors["rotary_cache"], tensors["kv_indices"]):
        raise ValueError("the kernel does not cover these inputs")
    return empty_paged_results(q)


_FAMILY = Family(
    Kernel("kernels.attention.paged", "latent_attention", operators.LATENT_ATTENTION),
    {
        "q": 3,
        "q_rotary": 3,
        "cache": 3,
        "rotary_cache": 3,
        "qo_indptr": 1,
        "kv_indptr": 1,
        "kv_indices": 1,
        "scale": 0,
        "last_page_len": 1,
    },
    ("out", "lse"),
    _shapes,
    readings=(Reading(), Reading("ln", {"natural_log": True}, shows_in="lse")),
    knobs=lambda _: {},
    priors=lambda _: [{}],
    options=lambda *_: {},
    offsets=("qo_indptr", "kv_indptr"),
)
LATENT_ATTENTION = bound_move("latent_attention", "latent attention (MLA) over a paged cache as one call", _FAMILY)
