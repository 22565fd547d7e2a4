"""The last projection and its cross-entropy, against both in FP64."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from kernelarc import ops
from kernelarc.kernels.loss import chunked_loss, exponential_loss, row_losses
from kernelarc.kernels.loss.row_losses import MAGNIFIED, Criterion

CRITERIA = [Criterion(), Criterion(3, 0.1), Criterion(scale=0.5), Criterion(-100, 0.2, 1 / 4, 4.0)]


def written_out(logits, labels, criterion):
    scores = logits * criterion.scale
    scores = scores if criterion.cap is None else criterion.cap * torch.tanh(scores)
    surprises = scores.logsumexp(1, keepdim=True) - scores
    losses = surprises.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    if criterion.label_smoothing:
        losses = torch.lerp(losses, surprises.mean(1), criterion.label_smoothing)
    return torch.where(labels == criterion.ignore_index, 0, losses)


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernel_gives_each_row_s_loss_and_gradient(criterion, dtype, kernel_device, monkeypatch):
    monkeypatch.setattr(row_losses, "_LARGEST_BLOCK", 32)
    torch.manual_seed(0)
    classes = 71
    logits = (5 * torch.randn(4, 80, device=kernel_device)).to(dtype)
    logits[1] += 1000
    if criterion == Criterion():
        logits[0, :40] = -torch.inf
    labels = torch.tensor([70, 0, criterion.ignore_index, 33], device=kernel_device)
    exact = logits[:, :classes].double().requires_grad_()
    expected = written_out(exact, labels, criterion)
    [gradient] = torch.autograd.grad(expected.sum(), exact)

    assert_close(row_losses.losses(logits, labels, classes, criterion), expected.float(), atol=1e-4, rtol=1e-5)
    assert_close(logits[:, :classes] / MAGNIFIED, gradient.to(dtype), atol=1e-6, rtol=2 * torch.finfo(dtype).eps)
    assert not logits[:, classes:].any()


def test_the_kernel_compiles_with_wide_loads():
    script = """if True:
        import torch
        from kernelarc.device.offline_triton import compile_only
        from kernelarc.kernels.loss.row_losses import Criterion, losses
        logits = torch.empty(2, 50304, dtype=torch.bfloat16)
        with compile_only(90) as kernels:
            losses(logits, torch.zeros(2, dtype=torch.int64), 50257, Criterion(-100, 0.1, 1 / 30, 30.0))
        print("ld.global.v4" in kernels[0].asm["ptx"])
    """
    compiling = {name: text for name, text in os.environ.items() if name != "TRITON_INTERPRET"}
    finished = subprocess.run([sys.executable, "-c", script], env=compiling, capture_output=True, text=True)
    assert finished.stdout == "True\n", finished.stderr


def operands(device, dtype, rows=(3, 50), classes=131):
    torch.manual_seed(0)
    hidden = torch.randn(24, *rows, device=device).movedim(0, -1)
    weight = torch.randn(classes, 24, device=device) / 3
    leaves = [one.to(dtype).requires_grad_() for one in (hidden, weight, torch.randn(classes, device=device))]
    labels = torch.randint(classes, rows, device=device)
    return *leaves, labels.masked_fill(labels % 5 == 0, -100)


def plain(hidden, weight, labels, *, bias=None, softcap=None, **options):
    logits = functional.linear(hidden, weight, bias).flatten(0, -2)
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    return functional.cross_entropy(logits if logits.itemsize > 2 else logits.float(), labels.flatten(), **options)


def results(function, hidden, weight, bias, labels, **options):
    loss = function(hidden, weight, labels, bias=bias, **options)
    return loss, *torch.autograd.grad(3 * loss, [leaf for leaf in (hidden, weight, bias) if leaf.requires_grad])


@pytest.mark.parametrize("options", [{}, {"reduction": "sum", "label_smoothing": 0.1, "softcap": 3.0}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_chunks_are_as_accurate_as_the_whole(options, dtype, device, monkeypatch):
    monkeypatch.setattr(chunked_loss, "CHUNK_BYTES", 1 << 14)
    monkeypatch.setattr(chunked_loss, "WHOLE_BYTES", 1 << 14)
    *leaves, labels = operands(device, dtype)
    exact = results(plain, *(leaf.detach().double().requires_grad_() for leaf in leaves), labels, **options)
    found = results(ops.linear_cross_entropy, *leaves, labels, **options)
    for ours, eager, right in zip(found, results(plain, *leaves, labels, **options), exact, strict=True):
        assert (ours.dtype, ours.shape) == (eager.dtype, eager.shape)
        slack = 1e-6 if ours.ndim else 1e-4  # one number's error is a matter of luck
        assert (ours - right).norm() <= 1.25 * (eager - right).norm() + slack * right.norm()


def plain_exponentials(hidden, weight, scale, out, shifts, notes, is_needed):
    if is_needed:
        logits = functional.linear(hidden, weight).float()
        out.copy_((scale * (logits - shifts[:, None])).exp())
        for tile, note in enumerate(notes):
            columns = slice(256 * tile, 256 * (tile + 1))
            note.copy_(torch.stack([out[:, columns].float().sum(1), logits[:, columns].amax(1)], 1))


def plain_product(out, a, b, row_factors, adds):
    product = a.float() @ b.float() * (1 if row_factors is None else row_factors[:, None])
    out.copy_(out + product if adds else product)


@pytest.mark.parametrize(
    ("size", "classes", "is_learnt", "is_whole"),
    [(1, 531, False, True), (60, 300, False, False), (12, 131, True, True)],
    ids=["ordinary", "labels far below the largest logit, in chunks", "labels far above all others"],
)
def test_exponentials_in_place_of_logits(size, classes, is_learnt, is_whole, kernel_device, monkeypatch):
    if not exponential_loss.may_run(*torch.ones(2, 8, 8, dtype=torch.bfloat16, device=kernel_device)):
        monkeypatch.setattr(exponential_loss, "may_run", lambda *_: True)
        monkeypatch.setattr(exponential_loss, "_store_exponentials", plain_exponentials)
        monkeypatch.setattr(exponential_loss, "_store_product", plain_product)
    if not is_whole:
        monkeypatch.setattr(chunked_loss, "CHUNK_BYTES", 1 << 15)
        monkeypatch.setattr(chunked_loss, "WHOLE_BYTES", 1 << 15)
    hidden, weight, _, labels = operands(kernel_device, torch.bfloat16, (2, 37), classes)
    hidden = size * (weight[labels.clamp(min=0)] if is_learnt else hidden)

    def found_by(function, dtype):
        leaves = [one.detach().to(dtype).requires_grad_() for one in (hidden, weight)]
        loss = function(*leaves, labels)
        return loss, *torch.autograd.grad(3 * loss, leaves)

    ways = [(ops.linear_cross_entropy, torch.bfloat16), (plain, torch.bfloat16), (plain, torch.float64)]
    for ours, eager, right in zip(*(found_by(*way) for way in ways), strict=True):
        assert (ours - right).norm() <= 1.25 * (eager - right).norm() + (1e-6 if ours.ndim else 1e-4) * right.norm()


def test_a_frozen_weight_autocast_and_no_labels_at_all(device):
    hidden, weight, bias, labels = operands(device, torch.float32)
    weight.requires_grad_(False)
    both = (ops.linear_cross_entropy, plain)
    assert_close(*(results(function, hidden, weight, bias, labels) for function in both))
    ignored = torch.full_like(labels, -100)
    assert_close(*(results(function, hidden, weight, bias, ignored) for function in both), equal_nan=True)
    assert_close(*(results(one, hidden[:0], weight, bias, labels[:0], reduction="sum") for one in both))
    cast = [torch.autocast(device.type, torch.bfloat16)(function) for function in both]
    assert_close(*(results(function, hidden, weight, bias, labels) for function in cast), atol=2e-3, rtol=2e-2)


def test_it_has_a_tangent():
    hidden, weight, _, labels = operands("cpu", torch.float32)

    def tangent(function):
        return torch.func.jvp(lambda x: function(x, weight, labels, softcap=2.0), (hidden,), (hidden.cos(),))

    assert_close(tangent(ops.linear_cross_entropy), tangent(plain))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"labels": torch.zeros(3, 49, dtype=torch.int64)}, r"not \[3, 50, 24\], \[131, 24\] and \[3, 49\]"),
        ({"labels": torch.zeros(3, 50)}, "labels as torch.int64"),
        ({"labels": torch.full((3, 50), 131)}, "out of bounds"),
        ({"bias": torch.zeros(4)}, r"bias as \[classes=131\]"),
        ({"reduction": "none"}, "'mean' or 'sum'"),
        ({"label_smoothing": 2.0}, "from 0 to 1"),
        ({"softcap": 0.0}, "positive softcap"),
    ],
)
def test_bad_input_gets_one_message(change, words):
    hidden, weight, _, labels = operands("cpu", torch.float32)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
        ops.linear_cross_entropy(**{"hidden": hidden, "weight": weight, "labels": labels} | change)
