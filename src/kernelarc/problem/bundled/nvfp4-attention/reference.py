import torch

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def to_e2m1(x: torch.Tensor) -> torch.Tensor:
    """A tie goes to the even code."""
    size, rounded = x.abs(), torch.zeros_like(x)
    for code in range(1, len(E2M1)):
        middle = (E2M1[code - 1] + E2M1[code]) / 2
        rounded = torch.where(size > middle if code % 2 else size >= middle, E2M1[code], rounded)
    return rounded.copysign(x)


def quantise(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Along the last axis. An e2m1 number times an e4m3 scale is exact in BF16."""
    amax = x.abs().max().float()
    g = torch.full_like(amax, 448 * 6) / amax
    blocks = x.reshape(*x.shape[:-1], -1, 16)
    s = (g * (blocks.abs().amax(-1, keepdim=True) / 6).float()).to(torch.float8_e4m3fn).float()
    factor = (1 / (s * (1 / g))).clamp(max=torch.finfo(torch.float32).max)
    return (to_e2m1((blocks.float() * factor).clamp(-6, 6)) * s).reshape(x.shape).bfloat16(), 1 / g


def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (left, left_scale), (right, right_scale) = quantise(a), quantise(b)
    right = right.repeat_interleave(a.shape[1] // b.shape[1], 1)
    return ((left @ right.mT).float() * (left_scale * right_scale)).bfloat16()


def run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scores = product(q, k) * q.shape[-1] ** -0.5 + mask
    weights = scores.float().softmax(-1).bfloat16()
    return product(weights, v.mT), weights


def generate(axes: dict[str, int], device: torch.device) -> dict[str, torch.Tensor]:
    def heads(count: int) -> torch.Tensor:
        return torch.randn(axes["batch"], count, axes["seq"], axes["size"], device=device, dtype=torch.bfloat16)

    hidden = torch.full((axes["batch"], 1, axes["seq"], axes["seq"]), torch.finfo(torch.bfloat16).min, device=device)
    return {
        "q": heads(axes["heads"]),
        "k": heads(axes["kv_heads"]),
        "v": heads(axes["kv_heads"]),
        "mask": hidden.triu(1).bfloat16(),
    }
