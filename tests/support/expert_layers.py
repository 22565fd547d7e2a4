"""One mixture of experts in many spellings, and look-alikes. Each takes what `draw` gives."""

import torch
import torch.nn.functional as F

EXPERTS = 6
CHOICES = 2
CAPACITY = 3


def draw(tokens=11, hidden=32, inner=16, dtype=torch.float64, device="cpu", seed=0, experts=EXPERTS):
    """The last expert's router weights keep it idle."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(experts, hidden), (experts, inner, hidden), (experts, inner, hidden), (experts, hidden, inner)]
    x = torch.randn(tokens, hidden, generator=generator)
    router, *weights = (torch.randn(shape, generator=generator) * shape[-1] ** -0.5 for shape in shapes)
    x[:, 0] = 1
    router[-1, 0] = -9
    return [tensor.to(device, dtype) for tensor in (x, router, *weights)]


def route(x, router):
    return (x.float() @ router.float().T).softmax(-1).to(x.dtype).topk(CHOICES)


def expert(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def one_hot_and_where(x, router, gate, up, down):
    weights, chosen = route(x, router)
    out = torch.zeros_like(x)
    mask = F.one_hot(chosen, len(gate)).permute(2, 1, 0)
    for e in range(len(gate)):
        choices, tokens = torch.where(mask[e])
        if tokens.numel() == 0:
            continue
        out.index_add_(0, tokens, expert(x[tokens], gate[e], up[e], down[e]) * weights[tokens, choices, None])
    return out


def only_the_experts_that_were_hit(x, router, gate, up, down):
    weights, chosen = route(x, router)
    both = torch.cat([gate, up], 1)
    out = torch.zeros_like(x)
    mask = F.one_hot(chosen, len(gate) + 1).permute(2, 1, 0)
    for e in torch.greater(mask.sum((-1, -2)), 0).nonzero():
        e = e[0]
        if e == len(gate):
            continue
        choices, tokens = torch.where(mask[e])
        g, u = F.linear(x[None, tokens].reshape(-1, x.shape[1]), both[e]).chunk(2, -1)
        y = F.linear(g * g.sigmoid() * u, down[e])
        y *= weights[tokens, choices].unsqueeze(1)
        out.index_add_(0, tokens, y.to(out.dtype))
    return out


def masks_of_tokens(x, router, gate, up, down):
    weights, chosen = route(x, router)
    out = x.clone()  # a residual
    for e, (w_gate, w_up, w_down) in enumerate(zip(gate, up, down, strict=True)):
        is_chosen = chosen == e
        mask = is_chosen.any(1)
        if not mask.any():
            continue
        share = (weights * is_chosen).sum(1)[mask]
        out[mask] += share[:, None] * expert(x[mask], w_gate, w_up, w_down)
    return out


def masks_of_tokens_and_of_pairs(x, router, gate, up, down):
    weights, chosen = route(x, router)
    out = torch.zeros_like(x)
    for e in torch.unique(chosen).tolist():
        tokens = (chosen == e).any(-1).nonzero().flatten()
        y = expert(x.index_select(0, tokens), gate[e], up[e], down[e])
        out[tokens] = out[tokens] + y * weights[chosen == e].view(len(tokens), 1)
    return out


def dense_routing_weights(x, router, gate, up, down):
    weights, chosen = route(x, router)
    dense = x.new_zeros(len(x), len(gate)).scatter_(1, chosen, weights)
    out = torch.zeros_like(x)
    for e in range(len(gate)):
        [tokens] = (dense[:, e] > 0).nonzero(as_tuple=True)
        if len(tokens):
            y = expert(x[tokens], gate[e], up[e], down[e]) * dense[tokens, e].unsqueeze(-1)
            out.scatter_add_(0, tokens[:, None].expand(-1, x.shape[1]), y)
    return out


def a_threshold_for_routing(x, router, gate, up, down):
    scores = (x @ router.T).sigmoid()
    out = torch.zeros_like(x)
    for e in range(len(gate)):
        mask = scores[:, e] > 0.6
        out[mask] += expert(x[mask], gate[e], up[e], down[e])
    return out


def repeated_tokens(x, router, gate, up, down):
    weights, chosen = route(x, router)
    repeated = x.repeat_interleave(CHOICES, 0)
    y = torch.empty_like(repeated)
    for e in range(len(gate)):
        if (chosen.view(-1) == e).sum().item() > 0:
            y[chosen.view(-1) == e] = expert(repeated[chosen.view(-1) == e], gate[e], up[e], down[e])
    return (y.view(len(x), CHOICES, -1) * weights[..., None]).sum(1)


def places_of_pairs(x, router, gate, up, down):
    weights, chosen = route(x, router)
    out = torch.zeros_like(x)
    for e in range(len(gate)):
        pairs = torch.nonzero(chosen.flatten() == e).squeeze(1)
        rows = x[pairs // CHOICES].T
        y = torch.einsum("tf,hf->th", (F.silu(gate[e] @ rows) * (up[e] @ rows)).T, down[e])
        out.index_put_((pairs // CHOICES,), y * weights.flatten()[pairs, None], accumulate=True)
    return out


def choice_by_choice(x, router, gate, up, down):
    weights, chosen = route(x, router)
    out = torch.zeros_like(x)
    for k in range(CHOICES):
        for e in range(len(gate)):
            mask = chosen[:, k] == e
            if mask.any():
                out[mask] += weights[mask, k : k + 1] * expert(x[mask], gate[e], up[e], down[e])
    return out


def slices_by_counts(x, router, gate, up, down):
    weights, chosen = route(x, router)
    order = chosen.flatten().argsort()
    rows = x[order // CHOICES]
    counts = chosen.flatten().bincount(minlength=len(gate)).cpu().numpy()
    results = []
    start = 0
    for e, count in enumerate(counts):
        if count:
            results.append(expert(rows[start : start + int(count)], gate[e], up[e], down[e]))
        start += int(count)
    y = torch.empty_like(rows)
    y[order] = torch.cat(results)
    return (y.view(len(x), CHOICES, -1) * weights[..., None]).sum(1)


def slices_by_offsets(x, router, gate, up, down):
    weights, chosen = route(x, router)
    order = chosen.flatten().argsort()
    tokens = order // CHOICES
    offsets = torch.zeros(len(gate) + 1, dtype=torch.int32, device=x.device)
    offsets[1:] = F.one_hot(chosen, len(gate)).sum((0, 1)).cumsum(0)
    y = x.new_zeros(len(order), x.shape[1])
    for e in range(len(gate)):
        start = offsets[e].item()
        end = offsets[e + 1].item()
        if end > start:
            y[start:end] = expert(x[tokens[start:end]], gate[e], up[e], down[e])
    return torch.zeros_like(x).index_add_(0, tokens, y * weights.flatten()[order, None])


def split_by_counts(x, router, gate, up, down):
    _, chosen = route(x, router)
    order = chosen.flatten().argsort(stable=True)
    pieces = x[order // CHOICES].split(torch.bincount(chosen.flatten(), minlength=len(gate)).tolist())
    return torch.cat([expert(piece, gate[e], up[e], down[e]) for e, piece in enumerate(pieces)])


def a_capacity(x, router, gate, up, down):
    weights, chosen = route(x, router)
    out = torch.zeros_like(x)
    for e in range(len(gate)):
        places = (chosen == e).nonzero()
        tokens = places[:, 0]
        choices = places[:, 1]
        if len(tokens) > CAPACITY:
            tokens = tokens[:CAPACITY]
            choices = choices[:CAPACITY]
        out.index_add_(0, tokens, expert(x[tokens], gate[e], up[e], down[e]) * weights[tokens, choices, None])
    return out


def a_capacity_in_the_mask(x, router, gate, up, down):
    _, chosen = route(x, router)
    out = torch.zeros_like(x)
    for e in range(len(gate)):
        mask = (chosen == e).any(1)
        mask = mask & (mask.cumsum(0) <= CAPACITY)
        out[mask] += expert(x[mask], gate[e], up[e], down[e])
    return out


def padded_to_a_capacity(x, router, gate, up, down):
    weights, chosen = route(x, router)
    experts, order = chosen.flatten().sort(stable=True)
    counts = torch.bincount(experts, minlength=len(gate))
    ranks = torch.arange(len(order), device=x.device) - (counts.cumsum(0) - counts)[experts]
    fits = ranks < CAPACITY
    tokens = (order // CHOICES)[fits]
    padded = x.new_zeros(len(gate), CAPACITY, x.shape[1])
    padded[experts[fits], ranks[fits]] = x[tokens]
    y = (F.silu(padded @ gate.mT) * (padded @ up.mT)) @ down.mT
    shares = weights.flatten()[order][fits, None]
    return torch.zeros_like(x).index_add_(0, tokens, y[experts[fits], ranks[fits]] * shares)


def local_experts_with_biases(x, router, gate, up, down):
    """Another device has the first two experts. Gate and up are interleaved, and clamped."""
    weights, chosen = route(x, router)
    both = torch.stack([gate, up], 2).flatten(1, 2).mT
    out = torch.zeros_like(x)
    for e in range(len(gate) - 2):
        tokens, choices = torch.where(chosen == e + 2)
        z = x[tokens] @ both[e] + both[e, 0]
        g = z[..., ::2].clamp(max=0.7)
        y = torch.addmm(router[e], (z[..., 1::2] + 1) * g * torch.sigmoid(1.702 * g), down[e].T)
        out.index_add_(0, tokens, y * weights[tokens, choices, None])
    return out


def all_rows_added_at_the_end(x, router, gate, up, down):
    _, chosen = route(x, router)
    selected = [torch.where(chosen == e)[0] for e in range(len(gate))]
    results = [expert(x[tokens], gate[e], up[e], down[e]) for e, tokens in enumerate(selected)]
    return torch.zeros_like(x).index_add(0, torch.cat(selected), torch.cat(results))


def choices_found_among_the_tokens(x, router, gate, up, down):
    weights, chosen = route(x, router)
    out = torch.zeros_like(x)
    for e in range(len(gate)):
        tokens = torch.where((chosen == e).any(1))[0]
        is_own = chosen[tokens] == e
        first = weights[tokens][is_own]
        second = weights[tokens, is_own.nonzero()[:, 1]]
        third = weights[tokens][torch.arange(len(tokens), device=x.device), is_own.float().argmax(1)]
        out[tokens] += expert(x[tokens], gate[e], up[e], down[e]) * (first + second - third)[:, None]
    return out


def a_batch_and_columns_of_dense_weights(x, router, gate, up, down):
    weights, chosen = route(x[None, :10].view(2, 5, -1), router)
    dense = (weights[..., None] * (chosen[..., None] == torch.arange(len(gate), device=x.device))).sum(2)
    table = (chosen[..., None] == torch.arange(len(gate), device=x.device)).any(2)
    batch = x[:10].view(2, 5, -1)
    out = torch.zeros_like(batch)
    for e in range(len(gate)):
        mask = table[..., e]
        out[mask] += expert(batch[mask], gate[e], up[e], down[e]) * dense[mask][:, e, None]
    return out


def indices_as_lists(x, router, gate, up, down):
    weights, chosen = route(x, router)
    out = torch.zeros_like(x)
    mask = F.one_hot(chosen, len(gate)).permute(2, 1, 0)
    for e in range(len(gate)):
        choices, tokens = torch.where(mask[e] == 1)
        y = expert(x[tokens.tolist()], gate[e], up[e], down[e]) * weights[tokens.tolist(), choices.tolist(), None]
        out = out.index_add(0, tokens, y)
    return out


def running_sums_on_the_host(x, router, gate, up, down):
    weights, chosen = route(x, router)
    order = chosen.flatten().argsort()
    ends = chosen.flatten().bincount().cpu().numpy().cumsum(0)
    out = torch.zeros_like(x)
    for e, end in enumerate(ends):
        start = ends[e - 1] if e else 0
        if start != end:
            tokens = (order // CHOICES)[start:end]
            y = expert(x[tokens], gate[e], up[e], down[e]).mul_(weights.view(-1, 1)[order[start:end]])
            out.scatter_reduce_(0, tokens.view(-1, 1).repeat(1, x.shape[1]), y, reduce="sum")
    return out


def starts_and_counts(x, router, gate, up, down):
    _, chosen = route(x, router)
    experts, order = chosen.flatten().sort(stable=True)
    starts = torch.searchsorted(experts, torch.arange(len(gate), device=x.device))
    counts = torch.bincount(experts, minlength=len(gate))
    y = x[order // CHOICES]
    for e in range(1, len(gate)):
        span = slice(int(starts[e]), int(starts[e]) + int(counts[e]))
        y[span] += expert(x[order // CHOICES][span], gate[e], up[e], down[e])
    return y


def unique_with_counts(x, router, gate, up, down):
    _, chosen = route(x, router)
    experts, order = chosen.flatten().sort(stable=True)
    busy, counts = torch.unique_consecutive(experts, return_counts=True)
    pieces = x[order // CHOICES].split(counts.tolist())
    return torch.cat([expert(rows, gate[e], up[e], down[e]) for e, rows in zip(busy.tolist(), pieces, strict=True)])


def a_buffer_filled_in_a_loop(x, router, gate, up, down):
    weights, chosen = route(x, router)
    padded = x.new_zeros(len(gate), CAPACITY, x.shape[1])
    selected = [[part[:CAPACITY] for part in torch.where(chosen == e)] for e in range(len(gate))]
    for e, (tokens, _) in enumerate(selected):
        padded[e, : len(tokens)] = x[tokens]
    y = (F.silu(padded @ gate.mT) * (padded @ up.mT)) @ down.mT
    out = torch.zeros_like(x)
    for e, (tokens, choices) in enumerate(selected):
        out.index_add_(0, tokens, y[e, : len(tokens)] * weights[tokens, choices, None])
    return out


def quantised_in_the_loop(x, router, gate, up, down):
    _, chosen = route(x, router)
    out = torch.zeros_like(x)
    for e in range(len(gate)):
        tokens = torch.where(chosen == e)[0]
        blocks = x[tokens].reshape(len(tokens), 4, x.shape[1] // 4)
        scales = blocks.abs().amax(2, keepdim=True) / 7
        rows = ((blocks / scales).round() * scales).flatten(1)
        scale = gate[e].abs().max() / 7
        out.index_add_(0, tokens, expert(rows, (gate[e] / scale).round() * scale, up[e], down[e]))
    return out


def each_expert_s_choices_in_turn(x, router, gate, up, down):
    weights, chosen = route(x, router)
    out = torch.zeros_like(x)
    for e in range(len(gate)):
        is_chosen = chosen == e
        if not is_chosen.any():
            continue
        for k in range(CHOICES):
            [tokens] = torch.where(is_chosen[:, k])
            if len(tokens):
                out[tokens] += weights[tokens, k, None] * expert(x[tokens], gate[e], up[e], down[e])
    return out


def small_weights_dropped(x, router, gate, up, down):
    weights, chosen = route(x[None], router)
    encoded = F.one_hot(chosen, len(gate)).to(x.dtype)
    dense = (encoded * weights[..., None]).sum(2).view(len(x), -1)
    out = torch.zeros_like(x)
    for e in encoded.sum((0, 1, 2)).nonzero().flatten():
        tokens = torch.where(dense[:, e] > 0.2)[0]
        out.index_add_(0, tokens, expert(x[tokens], gate[e], up[e], down[e]) * dense[tokens, e, None])
    return out


def gradients(x, router, gate, up, down):
    weights, chosen = route(x, router)
    grad_x, grad_weights, grad_gate, grad_up = map(torch.zeros_like, (x, weights, gate, up))
    grad_down = down.clone()
    grad_bias = torch.zeros_like(router)
    for e in range(len(gate)):
        tokens, choices = torch.where(chosen == e)
        if tokens.numel() == 0:
            continue
        incoming = x[tokens].cos()
        inner = incoming @ down[e]
        grad_weights[tokens, choices] += inner.sum(1)
        grad_gate[e] += inner.T @ x[tokens]
        grad_up[e] = (x[tokens].t() @ inner).T * 2
        grad_down[e] = grad_down[e] + torch.mm(incoming.T, inner)
        grad_bias[e] += incoming.sum(0)
        grad_x.index_add_(0, tokens, inner @ gate[e])
    return grad_x, grad_weights, grad_gate, grad_up, grad_down, grad_bias


SPELLINGS = [
    choices_found_among_the_tokens,
    a_batch_and_columns_of_dense_weights,
    indices_as_lists,
    running_sums_on_the_host,
    starts_and_counts,
    unique_with_counts,
    a_buffer_filled_in_a_loop,
    quantised_in_the_loop,
    each_expert_s_choices_in_turn,
    small_weights_dropped,
    gradients,
    one_hot_and_where,
    only_the_experts_that_were_hit,
    masks_of_tokens,
    masks_of_tokens_and_of_pairs,
    dense_routing_weights,
    a_threshold_for_routing,
    repeated_tokens,
    places_of_pairs,
    choice_by_choice,
    slices_by_counts,
    slices_by_offsets,
    split_by_counts,
    a_capacity,
    a_capacity_in_the_mask,
    padded_to_a_capacity,
    local_experts_with_biases,
    all_rows_added_at_the_end,
]


def _loop_with(body):
    def run(x, router, gate, up, down):
        _, chosen = route(x, router)
        out = torch.zeros_like(x)
        for e in range(len(gate)):
            tokens = torch.where(chosen == e)[0]
            y = body(expert(x[tokens], gate[e], up[e], down[e]), tokens, e, out)
            if y is not None:
                out.index_add_(0, tokens, y)
        return out

    return run


def _stops_at_an_empty_expert(x, router, gate, up, down):
    _, chosen = route(x, router)
    out = torch.zeros_like(x)
    for e in range(len(gate)):
        tokens = torch.where(chosen == e)[0]
        if not len(tokens):
            break
        out.index_add_(0, tokens, expert(x[tokens], gate[e], up[e], down[e]))
    return out


def _tests_for_large_inputs(x, *weights):
    return one_hot_and_where(x / 2 if (x > 100).any() else x, *weights)


LOOK_ALIKES = {
    "centres each expert's rows": _loop_with(lambda y, *_: y - y.mean(0)),
    "takes a softmax over the rows": _loop_with(lambda y, *_: y.softmax(0)),
    "divides by the count": _loop_with(lambda y, tokens, *_: y * (1 / max(len(tokens), 1))),
    "skips experts with few rows": _loop_with(lambda y, tokens, *_: y if len(tokens) > 2 else None),
    "damps a crowded expert": _loop_with(lambda y, tokens, *_: y * 0.5 if len(tokens) > 500 else y),
    "boosts a lonely row": _loop_with(lambda y, tokens, *_: y.exp() if len(tokens) == 1 else y),
    "treats one expert otherwise": _loop_with(lambda y, _, e, __: -y if e == 3 else y),
    "reads what earlier experts wrote": _loop_with(lambda y, tokens, _, out: y * out[tokens]),
    "adds one to a sum over the rows": _loop_with(lambda y, *_: y * (y.sum(0) + 1)),
    "makes a tensor of the count": _loop_with(lambda y, tokens, *_: y * torch.tensor(len(tokens))),
    "numbers the rows": _loop_with(lambda y, *_: y * torch.arange(len(y))[:, None]),
    "reverses the rows": _loop_with(lambda y, *_: y.flip(0)),
    "stops at an empty expert": _stops_at_an_empty_expert,
    "tests for large inputs": _tests_for_large_inputs,
}
