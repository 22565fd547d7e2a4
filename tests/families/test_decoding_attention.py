import dataclasses
import functools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from kernelarc.api.backend import planning
from kernelarc.capture.graph import DynamoGraph, GraphCall
from kernelarc.compiler.codegen.plan import write_plan
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import Kernel, operation
from kernelarc.device.target import described_target, present_target
from kernelarc.families import decoding_attention
from kernelarc.families.decoding_attention import DECODING_ATTENTION

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
TARGET = present_target(DEVICE) if DEVICE.type == "cuda" else described_target(90)
BF16 = torch.bfloat16
LOWEST = torch.finfo(BF16).min
BATCH = 2
HEADS = 4
SIZE = 32
LENGTH = 21
POSITION = 13
VIEWS = {"reshape", "permute", "expand", "slice", "unsqueeze", "squeeze", "select"}


@pytest.fixture(autouse=True)
def every_cache_is_large(monkeypatch):
    monkeypatch.setattr(decoding_attention, "_SMALL_CACHE_BYTES", 0)


def unchanged(x, *_):
    return x


def weight_last(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def weight_plus_one(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * (1.0 + weight.float())).to(x.dtype)


def rotate(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def rotate_chunks(x, cos, sin):
    first, second = x.chunk(2, -1)
    return sin * torch.cat((-second, first), -1) + cos * x


def rotate_some(x, cos, sin):
    return torch.cat((rotate(x[..., :16], cos[..., :16], sin[..., :16]), x[..., 16:]), -1)


def rotate_back(x, cos, sin):
    return x * cos + torch.cat((x[..., 16:], -x[..., :16]), -1) * sin


def rotate_pairs(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def rotate_by_head(x, cos, sin):
    by_head = torch.arange(x.shape[1], device=x.device).to(x.dtype)[:, None, None]
    return rotate(x, cos * by_head, sin * by_head)


def copy_in(cache, new, position):
    return cache.index_copy_(2, position, new)


def put_in(cache, new, position):
    cache[:, :, position] = new
    return cache


def add_in(cache, new, position):
    return cache.index_add_(2, position, new)


def roll_in(cache, new, position, places=1, index=-1):
    rolled = cache.roll(-places, dims=-2)
    rolled[:, :, torch.tensor([index], device=cache.device)] = new
    return cache.copy_(rolled)


def join_in(cache, new, position):
    return cache.copy_(torch.cat((cache[:, :, 1:], new), 2))


def repeated(x):
    batch, heads, length, size = x.shape
    return x[:, :, None].expand(batch, heads, HEADS // heads, length, size).reshape(batch, HEADS, length, size)


def sdpa(q, k, v, visible):
    return F.scaled_dot_product_attention(q, repeated(k), repeated(v), visible, scale=0.2)


def grouped_without_mask(q, k, v, visible):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def added(q, k, v, visible, fill=LOWEST, cap=None, scale=0.2):
    scores = q @ repeated(k).mT * scale
    if cap:
        scores = (scores / cap).tanh() * cap
    scores = scores + torch.where(visible, 0, fill).to(q.dtype)
    return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ repeated(v)


def filled(q, k, v, visible):
    scores = (q @ repeated(k).mT / 5).masked_fill(~visible, -math.inf)
    return scores.softmax(-1) @ repeated(v)


@dataclasses.dataclass
class Step:
    norm: object = unchanged
    rotation: object = rotate
    write: object = copy_in
    attention: object = sdpa
    kv_heads: int = 2

    def __call__(self, q, k, v, keys, values, position, visible, cos, sin, weights):
        q, k, v = (x.view(BATCH, 1, -1, SIZE) for x in (q, k, v))
        tables = (cos[:, None], sin[:, None])
        if self.rotation is rotate_some:
            tables = tuple(table[..., :16] for table in tables)
        q = self.rotation(self.norm(q, weights[0]).transpose(1, 2), *tables)
        k = self.rotation(self.norm(k, weights[1]).transpose(1, 2), *tables)
        keys = self.write(keys, k, position)
        values = self.write(values, v.transpose(1, 2), position)
        return self.attention(q, keys, values, visible).transpose(1, 2).reshape(BATCH, 1, -1)

    def inputs(self):
        torch.manual_seed(0)
        heads = [torch.randn(BATCH, 1, count * SIZE) for count in (HEADS, self.kv_heads, self.kv_heads)]
        caches = [torch.randn(BATCH, self.kv_heads, LENGTH, SIZE) for _ in range(2)]
        angles = 3 * torch.randn(BATCH, 1, SIZE)
        keys = torch.arange(LENGTH)
        visible = (keys >= torch.tensor([0, 6]).view(BATCH, 1, 1, 1)) & (keys <= POSITION) | (keys == LENGTH - 1)
        given = [*heads, *caches, torch.tensor([POSITION]), visible, angles.cos(), angles.sin()]
        given.append(0.5 * torch.randn(2, SIZE))
        return [x.to(DEVICE, BF16 if x.is_floating_point() else x.dtype) for x in given]


def rewritten(function, inputs):
    """Returns the program after the move, having checked its results and what it does to its inputs."""
    program = trace(function, inputs, TARGET, updates=True, varying=False)
    DECODING_ATTENTION.apply(program, {})
    program.graph.lint()
    theirs = [x.clone() for x in inputs]
    ours = [x.clone() for x in inputs]
    torch.testing.assert_close(run(program, *ours), function(*theirs), atol=0.03, rtol=0.02)
    torch.testing.assert_close(ours, theirs)
    return program


def kernels(program):
    return {node.target.name: node for node in program.nodes if isinstance(node.target, Kernel)}


@pytest.mark.parametrize(
    "step",
    [
        Step(),
        Step(weight_last, rotate_chunks, put_in, kv_heads=1),
        Step(weight_plus_one, write=roll_in),
        Step(lambda x, weight: F.rms_norm(x, [SIZE], weight, 1e-5), unchanged, join_in, kv_heads=HEADS),
        Step(rotation=rotate_some, attention=grouped_without_mask),
        Step(attention=added),
        Step(attention=functools.partial(added, cap=2.0, fill=-1e4)),
        Step(attention=filled),
    ],
)
def test_all_from_the_projections_to_the_result_is_one_call(step):
    program = rewritten(step, step.inputs())
    assert "append_and_attend" in kernels(program)
    of_the_mask = {"where", "to", "bitwise_not", "logical_not", "scalar_tensor", ""}
    assert set(map(operation, program.nodes)) <= VIEWS | of_the_mask


@pytest.mark.parametrize("rotation", [rotate_back, rotate_pairs, rotate_by_head])
def test_another_rotation_stays_before_the_call(rotation):
    step = Step(weight_last, rotation)
    call = kernels(rewritten(step, step.inputs()))["append_and_attend"]
    assert not {"cos", "norm"} & call.kwargs.keys()


@pytest.mark.parametrize("write", [add_in, functools.partial(roll_in, places=2), functools.partial(roll_in, index=0)])
def test_another_write_stays_before_the_call(write):
    step = Step(write=write)
    assert "attend" in kernels(rewritten(step, step.inputs()))


def at_two_positions(q, k, v, keys, values, position, visible, *_):
    keys.index_copy_(2, position, k.view(BATCH, -1, 1, SIZE))
    values.index_copy_(2, position - 1, v.view(BATCH, -1, 1, SIZE))
    return sdpa(q.view(BATCH, -1, 1, SIZE), keys, values, visible)


def with_an_early_reader(q, k, v, keys, values, position, visible, *_):
    keys.index_copy_(2, position, k.view(BATCH, -1, 1, SIZE))
    values.index_copy_(2, position, v.view(BATCH, -1, 1, SIZE))
    return sdpa(q.view(BATCH, -1, 1, SIZE) + keys[:, :1, POSITION, None], keys, values, visible)


def with_a_key_from_the_cache(q, k, v, keys, values, position, visible, *_):
    keys.index_copy_(2, position, values[:, :, POSITION, None])
    values.index_copy_(2, position, v.view(BATCH, -1, 1, SIZE))
    return sdpa(q.view(BATCH, -1, 1, SIZE), keys, values, visible)


@pytest.mark.parametrize("function", [at_two_positions, with_an_early_reader, with_a_key_from_the_cache])
def test_writes_that_cannot_wait_for_the_call_are_left(function):
    assert "attend" in kernels(rewritten(function, Step().inputs()))


def test_a_later_layer_may_read_the_same_cache_and_shares_the_spans():
    def two_layers(q, k, v, keys, values, position, visible, *rest):
        first = Step()(q, k, v, keys, values, position, visible, *rest)
        return sdpa(first.view(BATCH, -1, 1, SIZE), keys, values, visible[..., :LENGTH])

    program = rewritten(two_layers, Step().inputs())
    names = [node.target.name for node in program.nodes if isinstance(node.target, Kernel)]
    assert names == ["find_spans", "append_and_attend", "attend"]


def test_a_cache_may_have_its_length_before_its_heads():
    def by_position(q, k, v, keys, values, position, visible, cos, sin, _):
        q, k, v = (x.view(BATCH, 1, -1, SIZE) for x in (q, k, v))
        q, k = (rotate(x, cos[:, None], sin[:, None]) for x in (q, k))
        keys[:, position] = k
        values[:, position] = v
        return sdpa(*(x.transpose(1, 2) for x in (q, keys, values)), visible)

    inputs = Step().inputs()
    inputs[3:5] = [cache.transpose(1, 2).contiguous() for cache in inputs[3:5]]
    assert "cos" in kernels(rewritten(by_position, inputs))["append_and_attend"].kwargs


@pytest.mark.parametrize(("fill", "scale"), [(-1e4, 0.2), (-1e9, 0.2), (LOWEST, 1.0)])
def test_a_key_counts_if_its_score_outweighs_a_finite_mask(fill, scale):
    step = Step(rotation=unchanged, attention=functools.partial(added, fill=fill, scale=scale))
    inputs = step.inputs()
    q, k, _, keys, *_ = inputs
    q.fill_(1 / SIZE)
    k.fill_(0.9 * fill if scale == 1 else 0)
    keys.fill_(0.9 * fill if scale == 1 else 0)
    keys[:, :, LENGTH - 2] = -0.9 * fill if scale == 1 else -10 * fill
    inputs[6][..., LENGTH - 1] = False
    assert "find_spans" in kernels(rewritten(step, inputs))
    assert torch.equal(step(*inputs).view(BATCH, HEADS, SIZE), repeated(inputs[4])[:, :, LENGTH - 2])


@pytest.mark.parametrize("attention", [sdpa, added])
def test_a_wholly_hidden_row_gives_what_pytorch_gives(attention):
    step = Step(attention=attention)
    inputs = step.inputs()
    inputs[6][1] = False
    assert "find_spans" in kernels(rewritten(step, inputs))


@pytest.mark.parametrize(
    ("queries", "dtype", "options"), [(2, BF16, {}), (1, torch.float32, {}), (1, BF16, {"is_causal": True})]
)
def test_other_attention_is_left_alone(queries, dtype, options):
    inputs = [torch.randn(1, 2, length, SIZE, dtype=dtype, device=DEVICE) for length in (queries, 9, 9)]
    assert not kernels(rewritten(lambda *given: F.scaled_dot_product_attention(*given, **options), inputs))


@pytest.mark.parametrize("write", [copy_in, roll_in])
def test_one_plan_serves_caches_of_any_length(write):
    step = Step(weight_last, write=write)
    inputs = step.inputs()
    for place, axis in ((3, 2), (4, 2), (6, 3)):
        torch._dynamo.maybe_mark_dynamic(inputs[place], axis)
    sources = []
    torch.compiler.reset()

    def backend(module, examples):
        graph = DynamoGraph(module, examples)

        def planned(*given):
            sources.append(planning.default_plan(GraphCall(graph, given, is_open=True), TARGET).source)
            return module(*given)

        return planned

    with torch.no_grad(), mock.patch.object(planning, "DEFAULT_MOVES", (DECODING_ATTENTION.name,)):
        torch.compile(step, backend=backend)(*inputs)
    [source] = sources
    assert "append_and_attend(" in source.files["solution.py"]
    assert "rsqrt" not in source.files["solution.py"]


def test_a_plan_spells_numbers_that_are_not_finite():
    step = Step(attention=filled)
    source = write_plan("plan", rewritten(step, step.inputs()), list("abcdefghij")).source
    assert "fill=float('-inf')" in source
    assert "hidden_row=float('nan')" in source
