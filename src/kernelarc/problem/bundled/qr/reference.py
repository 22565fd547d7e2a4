from typing import Any

import torch

EPSILON = torch.finfo(torch.float32).eps
RESIDUAL_LIMIT, ORTHOGONALITY_LIMIT = 20, 100  # times n and epsilon, in the 1-norm
HARD_KINDS = ("deficient", "repeating", "clustered", "banded", "graded_rows", "collinear")


def run(matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    factors, tau = torch.geqrf(matrices)
    return factors, tau


def verify(inputs: dict[str, Any], outputs: dict[str, Any]) -> str | None:
    """A matrix has many factorisations, so each is held to its own backward error."""
    matrices, factors = inputs["matrices"].double(), outputs["factors"]
    q, n = product_of(factors.double(), outputs["tau"].double()), matrices.shape[-1]
    identity = torch.eye(n, dtype=q.dtype, device=q.device)
    for name, error, scale, limit in (
        ("R - Q'A", factors.triu() - q.mT @ matrices, matrices, RESIDUAL_LIMIT),
        ("Q'Q - I", q.mT @ q - identity, identity.expand_as(q), ORTHOGONALITY_LIMIT),
    ):
        found, allowed = one_norm(error), limit * n * EPSILON * one_norm(scale)
        if len(wrong := (~(found <= allowed)).nonzero()):  # written so that NaN fails
            first = int(wrong[0])
            sizes = f"{found[first]:.3g} where {allowed[first]:.3g} is allowed"
            return f"{name} is too large in {len(wrong)} of {len(found)} matrices: in matrix {first} it is {sizes}"
    return None


def product_of(factors: torch.Tensor, tau: torch.Tensor) -> torch.Tensor:
    """As `householder_product`, which takes a GPU's matrices one at a time."""
    identity = torch.eye(factors.shape[-1], dtype=factors.dtype, device=factors.device)
    v = factors.tril(-1) + identity
    scaled = tau[..., None] * v.mT
    weights: torch.Tensor = torch.linalg.solve_triangular(scaled @ v, scaled, upper=True, unitriangular=True)
    return identity - v @ weights


def one_norm(matrices: torch.Tensor) -> torch.Tensor:
    return matrices.abs().sum(-2).amax(-1)


def generate(axes: dict[str, int], device: torch.device) -> dict[str, torch.Tensor]:
    """A workload sets the axis of its kind to 1. Its columns shrink over `decades` powers of ten."""
    batch, decades = axes["batch"], axes.get("decades", 0)
    matrices = torch.randn(batch, axes["n"], axes["n"], device=device)
    if not axes.get("mixed"):
        kind = next((name for name in (*HARD_KINDS, "triangular") if axes.get(name)), "dense")
        return {"matrices": shaped(matrices, kind, decades)}
    kinds = [kind for hard in torch.randperm(len(HARD_KINDS)).tolist() for kind in ("dense", HARD_KINDS[hard])]
    places = torch.randperm(batch, device=device)
    for index, kind in enumerate(kinds[:batch]):
        chosen = places[index :: len(kinds)]
        matrices[chosen] = shaped(matrices[chosen], kind, decades)
    return {"matrices": matrices}


def shaped(matrices: torch.Tensor, kind: str, decades: int) -> torch.Tensor:
    n = matrices.shape[-1]
    position = torch.arange(n, device=matrices.device)
    along, rank = position / max(n - 1, 1), max(1, 3 * n // 4)
    match kind:
        case "deficient":
            matrices = matrices * (position < rank)
        case "repeating":
            matrices = torch.where(position < rank, matrices, matrices[..., position % rank] + 1e-5 * matrices)
        case "collinear":
            matrices = torch.randn_like(matrices[..., :1]) + 1e-4 * matrices
        case "banded":
            width = min(max(n // 32, 2), 32)
            matrices = matrices.triu(-width).tril(width) + torch.diag(1 - along / 2)
        case "triangular":
            matrices = matrices.triu() + torch.diag(1 - 0.75 * along)
        case "graded_rows":
            return matrices * 10 ** (-max(decades, 4) * along[:, None])
        case "clustered":
            tiny = torch.where(position < n // 2 + 2, EPSILON**0.5, 4 * EPSILON)
            return matrices * torch.where(position < n // 2 - 2, 1.0, tiny)
    return matrices * 10 ** (-decades * along)
