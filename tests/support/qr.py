"""Inputs and assertions for the tests of the QR kernels."""

import torch

from kernelarc import ops
from tests.support.hard_matrices import KINDS, compact_errors, errors

FP32_SHARE = 1 / 20  # of the contest's limits


def drawn(place, *shape):
    return torch.randn(shape, generator=torch.Generator(place).manual_seed(sum(shape)), device=place)


def assert_like_torch(matrices, modes=("reduced",), tolerance=3e-4):
    """A well-conditioned matrix has one factorisation, given LAPACK's signs."""
    on_cpu = matrices.cpu()
    pairs = [(ops.geqrf(matrices), torch.geqrf(on_cpu))]
    pairs += [(ops.qr(matrices, mode), torch.linalg.qr(on_cpu, mode)) for mode in modes]
    for ours, theirs in pairs:
        assert type(ours) is type(theirs) and ours[0].device == ours[1].device == matrices.device
        torch.testing.assert_close(tuple(ours), tuple(theirs), atol=tolerance, rtol=tolerance, check_device=False)
        for mine, its in zip(ours, theirs, strict=True):
            assert mine.numel() == 0 or mine.is_contiguous() == its.is_contiguous()


def assert_accurate(matrices):
    exact = torch.geqrf(matrices.cpu())  # LAPACK scales its norms, and so is right at every scale
    theirs = compact_errors(matrices, *(result.to(matrices.device) for result in exact))
    for precision, allowed in (
        ("fp32", (10 * theirs).clamp_min(FP32_SHARE)),
        ("fast", (10 * theirs).where(theirs > 1, 1)),
    ):
        compact = compact_errors(matrices, *ops.geqrf(matrices, precision))
        for found in (compact, errors(matrices, *ops.qr(matrices, precision=precision))):
            failed = {
                kind: share.tolist()
                for kind, share, most in zip(KINDS, found, allowed, strict=True)
                if not (share <= most).all()
            }
            assert not failed, precision
