"""The move that joins the last projection and its cross-entropy, and the logits that it leaves for later."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import kernelarc
from kernelarc.api.backend.training import deferred
from tests.support.backend import compiled

pytestmark = pytest.mark.filterwarnings("error:KernelArc runs")
CLASSES = 11


@pytest.fixture(autouse=True)
def with_gradients(fresh, graphs):
    with torch.enable_grad():
        yield


class Head(nn.Module):
    def __init__(self, criterion):
        super().__init__()
        self.body = nn.Linear(4, 4)
        self.projection = nn.Linear(4, CLASSES)
        self.criterion = criterion

    def forward(self, x, labels):
        return self.criterion(self.projection(self.body(x).tanh()), labels)


def batch(length=6, device="cpu"):
    labels = torch.randint(CLASSES, (2, length), device=device)
    labels[0, -2:] = -100
    return torch.randn(2, length, 4, device=device), labels


def fused(model, **settings):
    return compiled(model, options={"fused_loss": True}, **settings)


def is_fused(model):
    return {graph.has_fused_loss for graph in kernelarc.explain(model).graphs} == {True}


def step(call, model, *inputs, objective=lambda loss, *_: loss):
    outputs = call(*inputs)
    return outputs, torch.autograd.grad(objective(*outputs), list(model.parameters()))


def padded_labels(logits, labels):
    shifted = functional.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return functional.cross_entropy(logits.float().view(-1, CLASSES), shifted.view(-1)), logits


def sliced_logits(logits, labels):
    shifted = logits[..., :-1, :].contiguous()
    return (nn.CrossEntropyLoss(label_smoothing=0.1)(shifted.view(-1, CLASSES), labels[..., 1:].reshape(-1)),)


def capped_and_summed(logits, labels):
    capped = torch.tanh(logits / 3.0) * 3.0
    loss = functional.cross_entropy(capped.flatten(0, 1), labels.flatten(), reduction="sum") / (labels >= 0).sum()
    return loss, capped.float()


def classes_second(logits, labels):
    return (functional.cross_entropy((0.5 * logits).transpose(1, 2), labels.clamp(min=0), ignore_index=0),)


@pytest.mark.parametrize("criterion", [padded_labels, sliced_logits, capped_and_summed, classes_second])
def test_each_spelling_is_fused_at_any_length(criterion):
    model = Head(criterion)
    fast = fused(model, dynamic=criterion is padded_labels)
    for length in (6, 9) if criterion is padded_labels else (6,):
        inputs = batch(length)
        assert_close(step(fast, model, *inputs), step(model, model, *inputs))
    assert is_fused(fast)


def flat_loss(logits, labels, **options):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


@pytest.mark.parametrize(
    "criterion",
    [
        lambda logits, labels: (flat_loss(logits, labels) + logits.logsumexp(-1).mean(),),
        lambda logits, labels: (flat_loss(logits, labels, weight=torch.arange(1.0, CLASSES + 1)),),
        lambda logits, labels: (flat_loss(logits, labels, reduction="none").square().sum(),),
        lambda logits, labels: (flat_loss(logits[..., 1:], labels.clamp(max=5)),),
        lambda logits, labels: (flat_loss(logits.mul_(2), labels),),
        lambda logits, labels: (flat_loss(1 / logits.tanh(), labels),),
        lambda logits, labels: (functional.cross_entropy(logits.view(-1, 6), labels.new_ones(2 * CLASSES)),),
    ],
)
def test_a_look_alike_is_left_alone(criterion, monkeypatch):
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: graph.forward)
    model = Head(criterion)
    fast = fused(model)
    inputs = batch()
    assert_close(step(fast, model, *inputs), step(model, model, *inputs))
    assert not is_fused(fast)


def test_logits_are_made_only_if_they_are_read_and_from_the_weights_of_their_step(monkeypatch):
    model = Head(padded_labels)
    inputs = batch()
    expected = model(*inputs)[1].detach()
    fast = fused(model)

    with monkeypatch.context() as patch:
        patch.setattr(deferred.DeferredTensor, "value", None)
        loss, logits = fast(*inputs)
        loss.backward()
        logits = logits.clone().float()
        assert (logits.shape, logits.dtype, logits.requires_grad) == (expected.shape, expected.dtype, True)
    torch.optim.SGD(model.parameters(), lr=1).step()

    file = io.BytesIO()
    torch.save(logits, file)
    file.seek(0)
    readings = [logits.detach(), torch.tensor(logits.tolist()), torch.load(file), copy.deepcopy(logits)]
    assert_close(readings, [expected] * 4)
    assert {type(reading) for reading in readings} == {torch.Tensor}
    assert_close(compiled(lambda given: given[0].softmax(-1))(logits), expected[0].softmax(-1))


def test_logits_pass_gradients_on_but_refuse_to_retain_a_part_of_theirs():
    model = Head(padded_labels)
    inputs = batch()
    fast = fused(model)

    def distilled(loss, logits):
        before = logits.clone()
        logits[:, 0] *= 2
        return loss + (before * logits).mean()

    assert_close(*(step(call, model, *inputs, objective=distilled) for call in (fast, model)))
    loss, logits = fast(*inputs)
    with pytest.raises(RuntimeError, match=r"`autograd\.grad` on this output"):
        torch.autograd.grad(loss, logits, materialize_grads=True)
    logits.retain_grad()
    with pytest.raises(RuntimeError, match="`retain_grad` on this output"):
        loss.backward()


def test_under_autocast_and_only_where_it_is_wanted_or_pays():
    model = Head(capped_and_summed)
    inputs = batch()
    found, expected = (step(torch.autocast("cpu")(call), model, *inputs) for call in (fused(model), model))
    assert_close(found, expected, atol=5e-3, rtol=2e-2)
    small = compiled(Head(sliced_logits))
    small(*inputs)
    assert not is_fused(small)
    with pytest.raises(kernelarc.InputError, match="fused_loss is True, False or None"):
        compiled(torch.sin, options={"fused_loss": "yes"})(inputs[0])
