"""Other people's ways to write latent attention, and look-alikes with the same signature."""

import pytest
import torch

from kernelarc.compiler.patterns.binding import BINDING
from kernelarc.device.target import described_target
from tests.support.helpers import load, problem, space_of

# As one head of 40 numbers, whose first 32 are also its value.
PREFILL = """
def run(rope_keys, table, latents, starts, tail, rope_x, x, first_rows, temperature):
    result, log_sum = torch.zeros_like(x), torch.full(x.shape[:2], -math.inf, device=x.device)
    for b in range(len(tail)):
        own = table[starts[b] : starts[b + 1]]
        k = torch.cat([latents[own], rope_keys[own]], -1).flatten(0, 1).float()
        k = k[: len(k) - latents.shape[1] + int(tail[b])]
        rows = slice(int(first_rows[b]), int(first_rows[b + 1]))
        logits = torch.einsum("qhd,kd->hqk", torch.cat([x[rows], rope_x[rows]], -1).float(), k) * temperature
        is_seen = torch.ones_like(logits[0], dtype=torch.bool).tril(logits.shape[2] - logits.shape[1])
        logits = logits.masked_fill(~is_seen, -math.inf)
        log_sum[rows] = logits.logsumexp(2).T
        result[rows] = (logits.softmax(2) @ k[:, : x.shape[2]]).transpose(0, 1).to(x.dtype)
    return log_sum, result

def generate(axes, device):
    half = {"dtype": torch.float16, "device": device}
    return {
        "rope_keys": torch.randn(30, 4, 8, **half), "latents": torch.randn(30, 4, 32, **half),
        "table": torch.randperm(30)[:20], "starts": torch.tensor([0, 3, 20]), "tail": torch.tensor([2, 3]),
        "rope_x": torch.randn(9, 3, 8, **half), "x": torch.randn(9, 3, 32, **half),
        "first_rows": torch.tensor([0, 7, 9]),
    }
"""
# Both parts are equally wide, so only their values tell them apart.
DECODING = """
def run(a, b, b_cache, a_cache, table, starts, temperature):
    rows = []
    for i, own in enumerate(table.tensor_split(starts[1:-1].tolist())):
        values = b_cache[own, 0].float()
        logits = b[i].float() @ values.T + a[i].float() @ a_cache[own, 0].float().T
        rows.append(F.softmax(temperature * logits, 1) @ values)
    return torch.stack(rows).to(a.dtype)

def generate(axes, device):
    a, b = torch.randn(2, 2, 5, 16, dtype=torch.bfloat16)
    a_cache, b_cache = torch.randn(2, 30, 1, 16, dtype=torch.bfloat16)
    return {
        "a": a, "b": b, "a_cache": a_cache, "b_cache": b_cache,
        "table": torch.randperm(30)[:20], "starts": torch.tensor([0, 3, 20]),
    }
"""


def bound(text, outputs, device):
    names = text.partition("def run(")[2].partition(")")[0].split(", ")
    posed = problem(text, dict.fromkeys(names, "custom") | {"temperature": 0.2}, [{}], outputs)
    reference, space = space_of(posed, device, None if device.type == "cuda" else described_target(90))
    return reference, space, space.knobs.get("latent_attention", {}).get(BINDING, [])


@pytest.mark.parametrize(
    ("text", "outputs", "binding"),
    [
        (PREFILL, ("log_sum", "result"), "6 5 2 0 7 3 1 8 4 -> 1 0 ln"),
        (DECODING, ("result",), "1 0 2 3 - 5 4 6 - -> 0"),
    ],
    ids=["prefill", "decoding"],
)
def test_a_reference_has_one_binding_whose_plan_gives_its_results(text, outputs, binding, kernel_device, tmp_path):
    torch.manual_seed(0)
    reference, space, bindings = bound(text, outputs, kernel_device)
    assert bindings == [binding]
    module = load(space.render({"latent_attention": space.priors["latent_attention"][0]}), tmp_path)
    inputs = reference.draw(reference.problem.workloads[0])
    assert module.signature(*inputs) in module.PLANS
    torch.testing.assert_close(module.run(*inputs), reference.function(*inputs), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(
    "edit",
    [
        (".tril(logits.shape[2] - logits.shape[1])", ""),
        ("k[:, : x.shape[2]]", "k[:, -x.shape[2] :]"),
        ("        log_sum[rows] =", "        logits[..., :-50] = -math.inf\n        log_sum[rows] ="),
    ],
    ids=["no mask", "other values", "sliding window"],
)
def test_a_look_alike_is_left_alone(edit):
    assert edit[0] in PREFILL
    assert not bound(PREFILL.replace(*edit), ("log_sum", "result"), torch.device("cpu"))[2]
