import pytest
import torch

from kernelarc.guard.timing.flop import count_flop


@pytest.mark.parametrize(("is_causal", "scores"), [(False, 64 * 128), (True, 64 * 65 // 2)])
def test_grouped_attention_counts_only_the_scores_that_show(is_causal, scores, device):
    shapes = [(2, 4, 64, 32), (2, 2, 128, 32), (2, 2, 128, 32)]
    q, k, v = (torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True) for shape in shapes)

    def attend():
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)

    assert count_flop(attend) == (forward := 2 * 2 * 4 * scores * (32 + 32))
    assert count_flop(lambda: attend().sum().backward()) == 3 * forward
