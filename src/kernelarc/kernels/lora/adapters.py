"""LoRA's thin products in BF16 on Hopper, and their gradients. `ops.lora_operators` defines each in plain PyTorch.

A `down` is [rank, inputs] and an `up` is [outputs, rank], all in FP32 or all in BF16. A `low` is [rows, padded rank].
It and its gradient include `factor`, which is the adapter's scale over the share that dropout keeps. Widths are
multiples of 8.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import launch
from .frozen import summed
from .launch import NO_DROPOUT, Dropout, padded_rank, run


def _dense(*tensors: Tensor) -> list[Tensor]:
    """Returns them contiguous, and at multiples of 16 bytes."""
    dense = [one.contiguous() for one in tensors]
    return [one.clone() if one.data_ptr() % 16 else one for one in dense]


def _like(*tensors: Tensor) -> list[Tensor]:
    return [torch.empty_like(one) for one in tensors]


def down(
    x: Tensor, downs: Sequence[Tensor], seeds: Tensor | None, first: int, rate: float, factor: float
) -> list[Tensor]:
    """Returns the `low` of each adapter, which has a mask of its own."""
    rank = downs[0].shape[0]
    lows = [x.new_empty((x.shape[0], padded_rank(rank))) for _ in downs]
    walk = launch.down(len(downs))
    run(walk, _dense(x), (), _dense(*downs), rank, Dropout(seeds, first, rate), gathered=lows, factor=factor)
    return lows


def project(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    lows: Sequence[Tensor],
    ups: Sequence[Tensor],
    rows_vary: bool,
) -> list[Tensor]:
    """Returns each layer's result. Here an `up` is padded and in BF16, as one more step of the frozen product's K."""
    layers = zip(weights, biases, lows, ups, strict=True)
    return [summed((x, low), (weight.T, up.T), bias, None, rows_vary) for weight, bias, low, up in layers]


def up_gradients(
    d_outs: Sequence[Tensor], lows: Sequence[Tensor], ups: Sequence[Tensor], factor: float
) -> list[Tensor]:
    """Returns the gradient of each `low`, and then of each `up`."""
    lows = _dense(*lows)
    ups = _dense(*ups)
    d_lows = _like(*lows)
    d_ups = _like(*ups)
    walk = launch.UP_GRADIENTS
    run(walk, _dense(*d_outs), lows, ups, ups[0].shape[1], NO_DROPOUT, gathered=d_lows, factor=factor, gradients=d_ups)
    return [*d_lows, *d_ups]


def down_gradients(
    x: Tensor,
    d_lows: Sequence[Tensor],
    downs: Sequence[Tensor],
    d_outs: Sequence[Tensor],
    weights: Sequence[Tensor],
    rows_vary: bool,
    seeds: Tensor | None,
    first: int,
    rate: float,
) -> list[Tensor]:
    """Returns the gradient of each `down`. Given the frozen `weights`, it then returns the whole gradient of x."""
    downs = _dense(*downs)
    d_downs = _like(*downs)
    outs = [x.new_empty(x.shape)] if weights else []
    walk = launch.down_gradients(len(downs))
    dropout = Dropout(seeds, first, rate)
    run(walk, _dense(x), _dense(*d_lows), downs, downs[0].shape[0], dropout, outs=outs, gradients=d_downs)
    return [*d_downs, *(summed(d_outs, weights, None, thin, rows_vary) for thin in outs)]


def hidden(
    products: Sequence[Tensor],
    lows: Sequence[Tensor],
    trained: Sequence[Tensor],
    activation: str,
    seeds: Tensor | None,
    first: int,
    rate: float,
    factor: float,
) -> list[Tensor]:
    """Returns a gated MLP's hidden state, and the `low` of the last layer's adapter.

    `products` are the gate's and the value's with the frozen weights alone. `trained` are their `up`s and that `down`.
    """
    products = _dense(*products)
    lows = _dense(*lows)
    out, low = _like(products[0], lows[0])
    walk = launch.hidden(activation)
    dropout = Dropout(seeds, first, rate)
    run(walk, products, lows, _dense(*trained), trained[2].shape[0], dropout, outs=[out], gathered=[low], factor=factor)
    return [out, low]


def hidden_gradients(
    products: Sequence[Tensor],
    lows: Sequence[Tensor],
    trained: Sequence[Tensor],
    activation: str,
    seeds: Tensor | None,
    first: int,
    rate: float,
    factor: float,
) -> list[Tensor]:
    """Returns the gradients of what `hidden` takes, and makes its results again on the way.

    A third of `products` and of `lows` is the gradient of those results: the hidden state's through the frozen weight.
    """
    products = _dense(*products)
    lows = _dense(*lows)
    trained = _dense(*trained)
    found = _like(*products[:2], *lows[:2], *trained)
    walk = launch.hidden_gradients(activation)
    results = {"outs": found[:2], "gathered": found[2:4], "gradients": found[4:]}
    run(walk, products, lows, trained, trained[2].shape[0], Dropout(seeds, first, rate), factor=factor, **results)
    return found
