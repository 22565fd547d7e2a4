"""Seeded matrices that have broken QR kernels, and the two errors by which a factorisation is judged."""

import math

import torch

EPSILON = torch.finfo(torch.float32).eps


def _uniform(low, high):
    return low + (high - low) * torch.rand(()).item()


def _ramp(length, decades, like):
    return torch.logspace(0, -decades, length, dtype=like.dtype, device=like.device)


def _turned(matrix):
    """By three random reflections, which keep its singular values and fill its zeros."""
    for _ in range(3):
        v = torch.randn_like(matrix[:, :1])
        matrix = matrix - v @ (v.T @ matrix) * (2 / v.square().sum())
    return matrix


def _conditioned(a):
    spectrum = torch.zeros_like(a)
    spectrum.diagonal().copy_(_ramp(min(a.shape), _uniform(1, 12), a)[torch.randperm(min(a.shape))])
    left, right = (torch.linalg.qr(a.new_empty(size, size).normal_())[0] for size in a.shape)
    return left @ spectrum @ right


def _low_rank(a):
    rank = max(1, int(min(a.shape) * _uniform(0, 1) ** 2))
    return a[:, :rank] @ torch.randn_like(a[:rank])


def _gram(a):
    samples = a.new_empty(max(a.shape), int(max(a.shape) * _uniform(0.1, 2)) + 1).normal_()
    samples *= _ramp(samples.shape[1], _uniform(0, 4), a)
    return (samples @ samples.T)[: a.shape[0], : a.shape[1]]


def _kahan(a):
    """No pivot is small, yet the condition number grows exponentially."""
    step = _uniform(0.02, 0.3)
    return _turned(torch.eye(*a.shape, dtype=a.dtype, device=a.device) - step * torch.ones_like(a).triu(1))


def _hilbert(a):
    rows, columns = (torch.arange(size, dtype=a.dtype, device=a.device) for size in a.shape)
    return 1 / (1 + rows[:, None] + columns)


def _arrow(a):
    """Tiny dense columns spread the sparse ones after them, whose 1-norm then hides nothing."""
    dense = torch.arange(a.shape[1], device=a.device) < a.shape[1] * _uniform(0.05, 0.5)
    return torch.where(dense, 1e-6 * a, torch.eye(*a.shape, dtype=a.dtype, device=a.device))


def _banded(a):
    width = int(math.exp(_uniform(0, 3.5)))
    return a.triu(-width).tril(width)


KINDS = {
    "dense": lambda a: a,
    "conditioned": _conditioned,
    "graded rows": lambda a: a * _ramp(len(a), _uniform(2, 14), a)[:, None],
    "rising rows": lambda a: a * _ramp(len(a), _uniform(2, 14), a).flip(0)[:, None],
    "scaled rows": lambda a: a * 10 ** (-12 * torch.rand_like(a[:, :1])),
    "scaled columns": lambda a: a * 10 ** (-12 * torch.rand_like(a[:1])),
    "banded": _banded,
    "low rank": _low_rank,
    "zero": torch.zeros_like,
    "zero columns": lambda a: a * (torch.rand_like(a[:1]) < 0.6),
    "repeated columns": lambda a: a[:, torch.randint(a.shape[1], (a.shape[1],))],
    "collinear": lambda a: a[:, :1] + 10 ** -_uniform(0, 6) * a,
    "positive": lambda a: a.abs() + _uniform(0, 3),
    "constant": torch.ones_like,
    "gram": _gram,
    "kahan": _kahan,
    "hilbert": _hilbert,
    "arrow": _arrow,
    "sparse": lambda a: a * (torch.rand_like(a) < 3 / len(a)),
    "triangular": torch.triu,
    "lower triangular": torch.tril,
    "nearly triangular": lambda a: a.triu() + 10 ** -_uniform(3, 12) * a.tril(-1),
}


def hard_batch(rows, columns, seed, device="cpu", kinds=KINDS):
    """One matrix of each kind, at scales from 1e-30 to 1e30."""
    torch.manual_seed(seed)
    drawn = [KINDS[kind](torch.randn(rows, columns, dtype=torch.float64, device=device)) for kind in kinds]
    scales = [10.0 ** (-30, 0, 30, _uniform(-30, 30))[(seed + index) % 4] for index in range(len(drawn))]
    return torch.stack([matrix * scale for matrix, scale in zip(drawn, scales, strict=True)]).float()


def errors(matrices, q, r):
    """Each matrix's residual and loss of orthogonality, as shares of what GPU Mode's qr_v2 allows."""
    matrices, q, size = matrices.double(), q.double(), max(matrices.shape[-2:])
    residual = _one_norm(r[..., : q.shape[-1], :].triu() - q.mT @ matrices) / _one_norm(matrices).clamp_min(1e-300)
    loss = _one_norm(q.mT @ q - torch.eye(q.shape[-1], device=q.device))
    return torch.stack([residual / 20, loss / 100], -1) / (size * EPSILON)


def compact_errors(matrices, factors, tau):
    return errors(
        matrices, torch.linalg.householder_product(factors[..., : tau.shape[-1]].double(), tau.double()), factors
    )


def _one_norm(matrices):
    return matrices.abs().sum(-2).amax(-1)
