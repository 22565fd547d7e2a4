import torch


def run(a: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return a @ weight.T
