"""Scans as people write them. Each entry makes a function and its inputs."""

import torch
import torch.nn.functional as F


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def falling(*shape):
    return -torch.rand(shape) / 4


def lower(size, like, diagonal=0):
    return torch.ones(size, size, dtype=torch.bool, device=like.device).tril(diagonal)


def segment_sums(steps):
    size = steps.shape[-1]
    spread = steps.unsqueeze(-1).expand(*steps.shape, size).masked_fill(~lower(size, steps, -1), 0)
    return spread.cumsum(-2).masked_fill(~lower(size, steps), -torch.inf)


def differences(steps):
    totals = steps.cumsum(-1)
    return totals[..., :, None] - totals[..., None, :]


def state_space_by_tokens(x, steps, b, c, state=None):
    """`x` is [batch, length, heads, size]; `b` and `c` have groups. Returns the results and the last state."""
    b, c = (one.repeat_interleave(x.shape[2] // one.shape[2], 2) for one in (b, c))
    state = x.new_zeros(len(x), *x.shape[2:], b.shape[-1]) if state is None else state
    results = []
    for t in range(x.shape[1]):
        state = state * steps[:, t, :, None, None].exp() + x[:, t, :, :, None] * b[:, t, :, None, :]
        results.append(torch.einsum("bhpn,bhn->bhp", state, c[:, t]))
    return torch.stack(results, 1), state


def state_space_by_einsum(x, steps, b, c, chunk=16):
    b, c = (one.float().repeat(1, 1, x.shape[2] // one.shape[2], 1) for one in (b, c))
    length = x.shape[1]
    x = x.float() * -steps[..., None]
    x, b, c = (F.pad(one, (0, 0, 0, 0, 0, -length % chunk)).unflatten(1, (-1, chunk)) for one in (x, b, c))
    steps = F.pad(steps, (0, 0, 0, -length % chunk)).unflatten(1, (-1, chunk)).permute(0, 3, 1, 2)
    totals = steps.cumsum(-1)
    within = torch.einsum("bzihn,bzjhn,bhzij,bzjhp->bzihp", c, b, segment_sums(steps).exp(), x)
    states = torch.einsum("bzjhn,bhzj,bzjhp->bzhpn", b, (totals[..., -1:] - totals).exp(), x)
    states = torch.cat([torch.zeros_like(states[:, :1]), states], 1)
    states = torch.einsum("bhyz,bzhpn->byhpn", segment_sums(F.pad(totals[..., -1], (1, 0))).exp(), states)
    between = torch.einsum("bzihn,bzhpn,bhzi->bzihp", c, states[:, :-1], totals.exp())
    return (within + between).flatten(1, 2)[:, :length], states[:, -1]


def _state_space_inputs(length=40, dtype=torch.bfloat16):
    shapes = [(2, length, 4, 24), (2, length, 2, 20), (2, length, 2, 20)]
    x, b, c = (normal(*shape, dtype=dtype) for shape in shapes)
    return [x, falling(2, length, 4), b, c]


def _blocks(weigh):
    def run(q, k, v, steps):
        return (weigh(q.float() @ k.float().mT, steps) @ v.float()).to(v.dtype)

    return lambda: (run, [*(normal(2, 3, 20, 18, dtype=torch.float16) for _ in range(3)), falling(2, 3, 20)])


def _blocks_by_broadcasts(q, k, v, steps):
    q, k = (one.float()[:, :, :, None].expand(-1, -1, -1, 3, -1).reshape(-1, 20, 6, 18) for one in (q, k))
    scores = (q[:, :, None] * k[:, None]).sum(-1) * segment_sums(steps.float()).exp().permute(0, 2, 3, 1)
    return (scores.unsqueeze(-1) * v.unsqueeze(1)).sum(2)


def _chunk_states(x, totals, b):
    weighted = b * (totals[:, -1:] - totals).exp()[..., None]
    return (weighted[..., None, :] * x[..., None]).sum(1)


def from_transformers(model, name, **options):
    def run(*inputs):
        module = __import__(f"transformers.models.{model}.modeling_{model}", fromlist=[name])
        return getattr(module, name)(*inputs, **options)

    return run


def _mamba2(model):
    def make():
        x, steps, b, c = _state_space_inputs()
        run = from_transformers(model, "mamba2_chunk_scan", chunk_size=16, return_final_states=True)
        return run, [x, -steps, -torch.rand(4), b, c]

    return make


# With the kernels that each becomes.
CHUNKED = {
    "einsum": (lambda: (state_space_by_einsum, _state_space_inputs()), "decayed decayed scaled scaled"),
    "einsum in FP32": (
        lambda: (state_space_by_einsum, _state_space_inputs(32, torch.float32)),
        "decayed decayed scaled scaled",
    ),
    "mamba2": (_mamba2("mamba2"), "decayed decayed scaled scaled"),
    "broadcasts": (
        lambda: (
            _blocks_by_broadcasts,
            [normal(2, 20, 2, 18), normal(2, 20, 2, 18), normal(2, 20, 6, 17), falling(2, 6, 20).bfloat16()],
        ),
        "decayed",
    ),
    "mask before": (_blocks(lambda s, a: s * differences(a).masked_fill(~lower(20, a), -torch.inf).exp()), "decayed"),
    "two trils": (_blocks(lambda s, a: s * differences(a).tril().exp().tril()), "decayed"),
    "mask last": (_blocks(lambda s, a: torch.where(lower(20, a), s * differences(a).exp(), 0)), "decayed"),
    "mask as a factor": (_blocks(lambda s, a: s * differences(a).exp() * lower(20, a)), "decayed"),
    "scores given": (_blocks(lambda s, a: s.tanh() * segment_sums(a).exp()), "decayed"),
    "chunk states": (
        lambda: (_chunk_states, [normal(2, 20, 3, 17), falling(2, 20, 3), normal(2, 20, 3, 33)]),
        "scaled",
    ),
    "segment sums": (lambda: (segment_sums, [normal(2, 3, 21)]), "segment"),
    "decays": (lambda: (lambda a: segment_sums(a.float()).exp().to(a.dtype), [normal(3, 21).bfloat16()]), "segment"),
    "decays in BF16": (lambda: (lambda a: segment_sums(a).exp(), [falling(3, 21).bfloat16()]), "segment"),
    # Look-alikes.
    "decays transposed": (_blocks(lambda s, a: s * segment_sums(a).exp().mT), "segment"),
    "no mask": (_blocks(lambda s, a: s * differences(a).exp()), ""),
    "no diagonal": (_blocks(lambda s, a: (s * differences(a).exp()).tril(-1)), ""),
    "ones above": (_blocks(lambda s, a: s * differences(a).tril().exp()), ""),
    "rising": (_blocks(lambda s, a: s * differences(a).mT.exp().tril()), ""),
    "own step too": (_blocks(lambda s, a: s * (a[..., None].expand(2, 3, 20, 20).tril().cumsum(-2)).exp().tril()), ""),
}


def delta_by_tokens(q, k, v, steps, beta, state=None):
    """Tensors are [batch, length, heads, ...]. Returns the results and the last state."""
    state = v.new_zeros(len(k), *k.shape[2:], v.shape[-1]) if state is None else state
    results = []
    for t in range(k.shape[1]):
        state = steps[:, t].exp()[..., None, None] * state
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, t], error * beta[:, t, :, None])
        results.append((q[:, t, :, None] @ state).squeeze(-2))
    return torch.stack(results, 1), state


def invert_by_rows(matrices, sign=1):
    matrices = matrices.clone()
    for i in range(1, matrices.shape[-1]):
        row = matrices[..., i, :i].clone()
        matrices[..., i, :i] = torch.add(row, (row[..., None] * matrices[..., :i, :i].clone()).sum(-2), alpha=sign)
    return matrices + torch.eye(matrices.shape[-1], device=matrices.device)


def _invert_in_place(matrices):
    matrices = matrices.tril(-1)
    for i in range(1, matrices.shape[-1]):
        matrices[..., i, :i] += (matrices[..., i, None, :i] @ matrices[..., :i, :i]).squeeze(-2)
    return matrices


def delta_by_chunks(q, k, v, steps, beta, chunk=16):
    q, k, v, steps, beta = (one.transpose(1, 2).unflatten(2, (-1, chunk)) for one in (q, k, v, steps, beta))
    totals = steps.cumsum(-1)
    decays = (totals[..., None] - totals[..., None, :]).tril().exp().tril()
    written = k * beta[..., None]
    inverse = invert_by_rows(-(written @ k.mT * decays).tril(-1))
    fresh = inverse @ (v * beta[..., None])
    erasers = inverse @ (written * totals.exp()[..., None])
    state = v.new_zeros(*k.shape[:2], k.shape[-1], v.shape[-1])
    out = torch.zeros_like(fresh)
    for i in range(k.shape[2]):
        scores = (q[:, :, i] @ k[:, :, i].mT * decays[:, :, i]).masked_fill_(~lower(chunk, q), 0)
        corrections = fresh[:, :, i] - erasers[:, :, i] @ state
        out[:, :, i] = (q[:, :, i] * totals[:, :, i, :, None].exp()) @ state + scores @ corrections
        remaining = (totals[:, :, i, -1, None] - totals[:, :, i]).exp()
        state = state * totals[:, :, i, -1, None, None].exp() + (k[:, :, i] * remaining[..., None]).mT @ corrections
    return out.flatten(2, 3).transpose(1, 2), state


def delta_inputs(length, key_size=20, value_size=24):
    q, k = (F.normalize(normal(1, length, 2, key_size), dim=-1) for _ in range(2))
    return [q, k, normal(1, length, 2, value_size), falling(1, length, 2), torch.rand(1, length, 2)]


def selective(x, dt, a, b, c):
    """The discretisation is inside the loop."""
    state = x.new_zeros(*x.shape[::2], a.shape[1])
    results = []
    for t in range(x.shape[1]):
        state = (dt[:, t, :, None] * a).exp() * state + (dt[:, t] * x[:, t])[..., None] * b[:, t, None]
        results.append((state * c[:, t, None]).sum(-1))
    return torch.stack(results, 1)


def gated(a, x, resets):
    state = torch.zeros_like(x[:, 0], dtype=torch.float32)
    out = torch.zeros_like(x)
    for t in range(x.shape[1]):
        state = torch.where(resets[:, t, None], 0, a[:, t].float() * state) + x[:, t].float()
        out[:, t] = state.to(x.dtype)
    return out, state


def moving_average(a, x):
    averages = [x[0]]
    for entry in x[1:]:
        averages.append(0.9 * averages[-1] + 0.1 * entry)
    return torch.stack(averages), averages[-1] * a[0]


def _token_shift(a, x):
    previous = a[0] * 0
    results = []
    for t in range(len(x)):
        results.append((previous + x[t]).softmax(-1))
        previous = a[t]
    return torch.stack(results)


def _in_the_buffer(a, x):
    out = torch.empty_like(x)
    out[0] = x[0]
    for t in range(1, len(x)):
        out[t] = a[t] * out[t - 1] + x[t]
    return out


def looped(turn, read=lambda state: state, first=lambda x: x[0] * 0, keeps="results"):
    def run(a, x):
        state = first(x)
        results = []
        for t in range(len(x)):
            state = turn(state, a[t], x[t], t)
            results.append(read(state))
        return state if keeps == "state" else (torch.cat(results, -1), state)

    return run


def linear(state, a, x, t):
    return a * state + x


def _pair(run, dtype=torch.float32):
    return lambda: (run, [torch.rand(18, 5, 5).to(dtype), normal(18, 5, 5, dtype=dtype)])


def dense(x, weight):
    state = x.new_zeros(x.shape[1:])
    results = []
    for entry in x:
        state = torch.tanh(state @ weight + entry)
        results.append(state)
    return torch.stack(results)


def two_states(q, k, v):
    memory = q.new_zeros(2, 6, 5)
    norm = q.new_ones(2, 6)
    results = []
    for t in range(len(q)):
        memory = memory * 0.9 + k[t, :, :, None] * v[t, :, None]
        norm = norm * 0.9 + k[t]
        results.append((q[t, :, :, None] * memory).sum(1) / (q[t] * norm).sum(1, keepdim=True))
    return torch.stack(results), norm


def _mamba():
    x, dt, b, c = normal(2, 7, 9), torch.rand(2, 7, 9), normal(2, 6, 9), normal(2, 6, 9)
    return from_transformers("mamba", "mamba_selective_scan", return_last_state=True), [x, dt, -torch.rand(7, 6), b, c]


QWEN_CHUNKS = from_transformers("qwen3_next", "torch_chunk_gated_delta_rule", chunk_size=16, output_final_state=True)
QWEN_TOKENS = from_transformers("qwen3_next", "torch_recurrent_gated_delta_rule", output_final_state=True)
LOOPS = {
    "delta by tokens": (lambda: (delta_by_tokens, delta_inputs(6)), "scan"),
    "delta by chunks": (lambda: (delta_by_chunks, delta_inputs(64)), "scan substitute"),
    "delta without its state": (lambda: (lambda *x: delta_by_chunks(*x)[0], delta_inputs(64)), "scan substitute"),
    "qwen3_next by chunks": (lambda: (QWEN_CHUNKS, delta_inputs(70)), "scan substitute substitute"),
    "qwen3_next by tokens": (lambda: (QWEN_TOKENS, delta_inputs(6)), "scan"),
    "state space by tokens": (lambda: (state_space_by_tokens, _state_space_inputs(5, torch.float32)), "scan"),
    "mamba": (_mamba, "scan"),
    "selective": (
        lambda: (
            selective,
            [normal(2, 9, 7), torch.rand(2, 9, 7), -torch.rand(7, 6), normal(2, 9, 6), normal(2, 9, 6)],
        ),
        "scan",
    ),
    "resets": (
        lambda: (gated, [torch.rand(2, 19, 5).bfloat16(), normal(2, 19, 5).bfloat16(), torch.rand(2, 19) < 0.2]),
        "scan",
    ),
    "moving average": (_pair(moving_average), "scan"),
    "in the buffer": (_pair(_in_the_buffer), "scan"),
    "in BF16": (_pair(looped(linear), torch.bfloat16), "scan"),
    "from a number": (_pair(looped(linear, first=lambda x: 0.0)), "scan"),
    "last state only": (_pair(looped(lambda state, a, x, t: torch.lerp(state, x, a), keeps="state")), "scan"),
    "softmax read-out": (_pair(looped(linear, lambda state: state.softmax(-1))), "scan"),
    "short last axis": (lambda: (looped(linear), [torch.rand(16, 2, 9, 3), normal(16, 2, 9, 3)]), "scan"),
    "dense": (lambda: (dense, [normal(5, 3, 20), normal(20, 20) / 5]), "scan"),
    "two states": (lambda: (two_states, [torch.rand(6, 2, 6), torch.rand(6, 2, 6), normal(6, 2, 5)]), "scan"),
    "rows in place": (lambda: (_invert_in_place, [normal(2, 3, 5, 5)]), "substitute"),
    # Look-alikes.
    "one turn differs": (_pair(looped(lambda state, a, x, t: a * state + (x if t != 9 else -x))), ""),
    "by the turn's number": (_pair(looped(lambda state, a, x, t: state + (x - state) / (t + 1))), ""),
    "state transposed": (_pair(looped(lambda state, a, x, t: a * state.T + x)), ""),
    "state shifted": (_pair(looped(lambda state, a, x, t: a * state.roll(1, 0) + x)), ""),
    "last input as its state": (_pair(_token_shift), ""),
    "running sum": (_pair(looped(lambda state, a, x, t: state + a * x, keeps="state")), ""),
    "rows subtracted": (lambda: (lambda a: invert_by_rows(a, -1), [normal(2, 6, 6)]), ""),
    "not a triangle": (lambda: (invert_by_rows, [normal(2, 6, 6)]), "substitute"),
}
