"""The sampling kernels, beside the sorts of Transformers and `torch.multinomial`."""

import functools
import os
import subprocess
import sys

import pytest
import torch
import transformers as hf

from kernelarc.kernels.sampling import draw
from kernelarc.kernels.sampling.truncation import Truncation


@pytest.fixture
def device(kernel_device):
    return kernel_device


def logits_of(kind, rows, vocabulary, dtype, device):
    values = torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(vocabulary))
    if kind == "peaked":
        values = 4 * values - 20
    if kind == "tied":
        values = values.round()  # with zeros of both signs
    if kind == "banned":
        values[:, 10:] = -torch.inf
    return values.to(device, dtype)


def check_truncation(logits, temperature, top_k, top_p):
    truncated = logits.flip(1).contiguous()
    truncation = Truncation(truncated, temperature, top_k, top_p)
    if logits.is_cuda:
        truncation.launch()  # nothing of it may stay
    truncated.copy_(logits)
    truncation.launch()

    def kept(share):
        scores = logits.double() / temperature
        if top_k:
            scores = hf.TopKLogitsWarper(top_k)(None, scores)
        if top_p < 1:
            scores = hf.TopPLogitsWarper(min(max(share, 0), 1))(None, scores)
        return scores.isfinite()

    found = truncated.isfinite()
    assert torch.equal(truncated[found], logits[found])
    assert (kept(top_p - 2e-6) <= found).all() and (found <= kept(top_p + 2e-6)).all()


@pytest.mark.parametrize(
    ("kind", "dtype", "temperature", "top_k", "top_p"),
    [
        ("flat", torch.bfloat16, 1.0, 50, 1.0),
        pytest.param("flat", torch.bfloat16, 0.7, 0, 0.9, marks=pytest.mark.gpu),
        pytest.param("peaked", torch.float16, 0.6, 20, 0.95, marks=pytest.mark.gpu),
        ("peaked", torch.float32, 1.5, 1100, 0.5),
        ("tied", torch.bfloat16, 1.0, 700, 0.9),
        ("tied", torch.bfloat16, 1e-4, 0, 0.0),
        ("banned", torch.bfloat16, 1.0, 50, 0.999),
        pytest.param("flat", torch.float16, 1.0, 1, 0.3, marks=pytest.mark.gpu),
        ("flat", torch.float16, 1.0, 10**6, 0.3),
    ],
)
def test_truncation_keeps_what_a_sort_keeps(kind, dtype, temperature, top_k, top_p, device, monkeypatch):
    if device.type == "cpu":  # only a GPU's sort is stable anyway
        monkeypatch.setattr(torch, "sort", functools.partial(torch.sort, stable=True))
    sizes = [(2, 2100)] if device.type == "cpu" else [(1, 7), (3, 2100), (1, 128256), (9, 262147)]
    for rows, vocabulary in sizes:
        check_truncation(logits_of(kind, rows, vocabulary, dtype, device), temperature, top_k, top_p)


def drawn(logits, temperature, ends=(), has_ended=()):
    rows = len(logits)
    device = logits.device
    progress = draw.Progress(
        sequences=torch.full((rows, 5), -1, device=device),
        column=torch.tensor(2, device=device),
        tokens=torch.full((rows, 1), -1, device=device),
        positions=torch.arange(rows, device=device)[:, None].clone(),
        has_ended=torch.tensor([row in has_ended for row in range(rows)], device=device),
    )
    reports = torch.full((2, rows + 1), -1, pin_memory=logits.is_cuda)
    drawing = draw.Draw(logits, temperature, torch.tensor(ends, dtype=torch.int64, device=device), 1)
    drawing.renew_noise()
    drawing.launch(progress, reports)
    assert progress.column == 3 and progress.positions.flatten().tolist() == list(range(1, rows + 1))
    *tokens, status = reports[3 % 2].tolist()
    assert progress.tokens.flatten().tolist() == tokens
    assert progress.sequences.tolist() == [[-1, -1, -1, token, -1] for token in tokens]
    return tokens, status, progress.has_ended.tolist()


def test_greedy_choice_is_argmax_with_ties_and_nans(device):
    logits = logits_of("tied", 11, 2100, torch.bfloat16, device)
    logits[1, 2050] = torch.nan
    logits[2] = -torch.inf
    assert drawn(logits, None)[:2] == (logits.float().argmax(-1).tolist(), draw.RUNNING.value)


@pytest.mark.parametrize("temperature", [1.0, 0.3, 1e-7])
def test_a_seed_gives_the_tokens_of_multinomial(temperature, device):
    logits = logits_of("tied", 9, 2100 if device.type == "cpu" else 128256, torch.bfloat16, device)
    torch.manual_seed(0)
    expected = torch.multinomial((logits.float() / temperature).softmax(-1), 1).flatten().tolist()
    following = torch.rand(3, device=device)
    torch.manual_seed(0)
    assert drawn(logits, temperature)[0] == expected
    assert torch.equal(torch.rand(3, device=device), following)


def test_rows_end_and_are_padded(device):
    logits = torch.eye(7, device=device)[[3, 4, 5]]
    assert drawn(logits, None, [6, 4], [0]) == ([1, 4, 5], draw.RUNNING.value, [True, True, False])
    assert drawn(logits, None, [5, 4], [0]) == ([1, 4, 5], draw.ENDED.value, [True, True, True])


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf])
def test_probabilities_that_are_no_numbers_are_reported(value, device):
    logits = logits_of("flat", 2, 300, torch.float16, device)
    logits[1, 17] = value
    Truncation(logits, 1.0, 5, 0.5).launch()
    tokens, status, _ = drawn(logits, 1.0)
    assert status == draw.INVALID.value and all(0 <= token < 300 for token in tokens)


def test_the_kernels_compile():
    script = """if True:
        import torch
        from kernelarc.device.offline_triton import compile_only
        from kernelarc.kernels.sampling import draw, truncation
        logits = torch.empty(2, 5000, dtype=torch.bfloat16)
        numbers = torch.empty(2, 2, dtype=torch.int64)
        with compile_only(90) as kernels:
            truncation.Truncation(logits, 0.7, 50, 0.9).launch()
            draw.Draw(logits, 0.7, numbers, 0).launch(draw.Progress(*[numbers] * 4, numbers > 0), numbers)
        print(len(kernels))
    """
    compiling = {name: text for name, text in os.environ.items() if name != "TRITON_INTERPRET"}
    finished = subprocess.run([sys.executable, "-c", script], env=compiling, capture_output=True, text=True)
    assert finished.stdout == "13\n", finished.stderr
