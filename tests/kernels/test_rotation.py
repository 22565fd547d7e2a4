import pytest
import torch

from kernelarc.kernels.attention.rotation import rotate
from kernelarc.kernels.norms import Norm, normalised


def turned_by_complex_numbers(x, angles):
    half = angles.shape[-1]
    turned = torch.complex(x[..., :half].double(), x[..., half : 2 * half].double()) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)


@pytest.mark.parametrize(
    ("dtype", "size", "turned", "repeats", "norm"),
    [
        (torch.bfloat16, 128, 128, 2, Norm(1e-6, rounds_first=True)),
        (torch.float16, 80, 24, 1, Norm(1e-6, offset=1.0)),
        (torch.float32, 36, 36, 2, None),
    ],
)
def test_queries_and_keys_of_one_projection(dtype, size, turned, repeats, norm, kernel_device):
    torch.manual_seed(0)
    q, k = torch.randn(2, 7, 4, size, device=kernel_device).to(dtype).split([3, 1], 2)
    weights = torch.rand(2, size, device=kernel_device).to(dtype).unbind() if norm else (None, None)
    angles = 6 * torch.rand(7, 1, turned // 2, device=kernel_device)
    tables = [
        table.repeat(1, 1, repeats).to(dtype if repeats == 2 else torch.float32)
        for table in (angles.cos(), angles.sin())
    ]
    found = rotate(q, k, 2 * tables, turned, norm, *weights)
    for one, given, weight in zip(found, (q, k), weights, strict=True):
        expected = turned_by_complex_numbers(normalised(given, norm, weight), angles)
        torch.testing.assert_close(one.double(), expected, rtol=0, atol=12 * torch.finfo(dtype).eps)
