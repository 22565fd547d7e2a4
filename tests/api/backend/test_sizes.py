"""Graphs whose sizes vary. Unless a test says otherwise, a stand-in takes Inductor's place."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import kernelarc
from kernelarc.agents.site_search import PLAIN
from kernelarc.api.backend import compiling, planning, replays
from kernelarc.capture.graph import DynamoGraph, GraphCall
from kernelarc.compiler.program import Program
from kernelarc.compiler.symbolic import GuardedSizes
from kernelarc.device.target import described_target
from kernelarc.families.attention_calls import PLAIN_ATTENTION
from kernelarc.store.kernel_table import KernelTable
from tests.support.backend import compiled, taken

pytestmark = pytest.mark.filterwarnings("error:KernelArc runs")


class Layer(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.scale = 0.3
        self.heads = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x, mask=None):
        batch, length, width = x.shape
        query, key, value = self.heads(x).view(batch, length, 3, 2, -1).permute(2, 0, 3, 1, 4)
        mask = None if mask is None else mask[:, None, None]
        attended = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=self.scale)
        return self.norm(self.out(attended.transpose(1, 2).reshape(batch, length, width)) + x)


def batch_of(batch, length, width=16):
    return torch.randn(batch, length, width), torch.arange(length) < torch.randint(1, length + 1, (batch, 1))


def test_no_new_size_compiles(inductor):
    layer = Layer()
    fast = compiled(layer, dynamic=True)
    fast(*batch_of(3, 7))
    compilations = len(inductor.options)
    chance = random.Random(0)
    sizes = [(2, 2), (16, 16), (3, 16), *((chance.randint(2, 20), chance.randint(2, 50)) for _ in range(30))]
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in sizes:
            inputs = batch_of(*size)
            assert_close(fast(*inputs), layer(*inputs))
    assert len(inductor.options) == compilations
    assert taken(fast) == [("default plan", 34)]


def test_integers_go_in_and_out(inductor):
    def function(x, shift):
        return (x + shift).sin() * shift, 2 * x.shape[0] + shift

    fast = compiled(function, dynamic=True)
    for rows, shift in [(3, 5), (4, 9), (5, -7), (5, -3), (6, 1), (6, 0), (7, -1), (8, 2)]:
        x = torch.randn(rows)
        assert_close(fast(x, shift), function(x, shift))
    assert {kind for kind, _ in taken(fast)} == {"default plan"}
    assert [calls for _, calls in taken(fast)][:2] == [3, 2]


def test_other_layouts_and_updates_get_plans(inductor):
    def step(cache, x):
        cache[: x.shape[0]] += x.flatten(1).sum(1)
        return x.relu() * 2

    fast = compiled(step, dynamic=True)
    for rows in (5, 7):
        images = torch.randn(rows, 3, 2, 12)
        for x in (images.to(memory_format=torch.channels_last), images[..., : rows + 3]):
            caches = torch.zeros(2, 20).unbind()
            assert_close([fast(caches[0], x), caches[0]], [step(caches[1], x), caches[1]])
    assert {kind for kind, _ in taken(fast)} == {"default plan"}


def test_a_float_is_a_constant_until_it_changes(inductor):
    layer = Layer()
    fast = compiled(lambda x, gain: layer(x) * gain, dynamic=True)
    for gain in (1.5, 1.5, 2.5, 3.5, 4.5):
        x = torch.randn(3, 5, 16)
        assert_close(fast(x, gain), layer(x) * gain)
    assert taken(fast) == [("default plan", 2), ("Inductor", 3)]


def test_a_float_that_differs_only_between_models_is_a_constant_of_each(inductor):
    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).sin() * self.gain

    x = torch.randn(3, 16)
    for gain in (1.5, 2.5, 3.5):
        model = Scaled(16, 16)
        model.gain = gain
        fast = compiled(model)
        assert_close(fast(x), model(x))
        assert taken(fast) == [("default plan", 1)]


def windows(image):
    patches = F.avg_pool2d(image, 2)
    batch, channels, height, width = patches.shape
    tokens = patches.flatten(2).transpose(1, 2).sin()
    return F.pad(tokens.reshape(batch, height, width, channels), (0, 0, 0, -width % 4))


def padded(image):
    height, width = (math.ceil(side / 5) * 5 - side for side in image.shape[2:])
    return F.pad(image, (0, width, 0, height)).sin()


@pytest.mark.parametrize("function", [windows, padded])
def test_the_size_of_an_image_in_patches_is_a_constant_until_it_changes(function, inductor):
    fast = compiled(function, dynamic=True)
    for shape in [(4, 3, 12, 12), (5, 3, 12, 12), (1, 3, 12, 12), (4, 3, 14, 20), (6, 3, 18, 28)]:
        image = torch.randn(shape)
        assert_close(fast(image), function(image))
    assert taken(fast) == [("default plan", 2), ("default plan", 1), ("default plan", 2)]


@pytest.mark.parametrize("is_marked", [False, True])
def test_the_size_of_another_image_varies_from_the_start(is_marked, inductor):
    function = windows if is_marked else lambda image: F.avg_pool2d(image, 2).sin().mean((2, 3))
    fast = compiled(function, dynamic=True)
    for shape in [(4, 3, 14, 20), (6, 3, 18, 28)]:
        image = torch.randn(shape)
        if is_marked:
            torch._dynamo.mark_dynamic(image, [2, 3])
        assert_close(fast(image), function(image))
    assert taken(fast) == [("default plan", 2)]


def test_a_split_along_a_size_that_varies_has_a_plan(inductor):
    def function(x):
        return [part.sin() for part in (*x.chunk(2), *x.split(8))]

    fast = compiled(function, dynamic=True)
    for rows in (12, 14, 11, 20):
        x = torch.randn(rows, 5)
        assert_close(fast(x), function(x))
    assert taken(fast) == [("default plan", 3), ("default plan", 1)]


@pytest.mark.parametrize(
    "size_of",
    [
        lambda n: math.ceil(n / 5) * 5,
        lambda n: math.floor((n + 3) / 4),
        lambda n: int(n**0.5),
        lambda n: int(math.sqrt(n)),
        lambda n: int(n * 0.3),
    ],
)
def test_a_size_may_be_computed_through_a_float(size_of, inductor):
    def function(x):
        return torch.arange(size_of(x.shape[0])) * x.sum()

    fast = compiled(function, dynamic=True)
    for rows in range(12, 51):
        x = torch.randn(rows)
        assert_close(fast(x), function(x))
    assert taken(fast) == [("default plan", 39)]


def test_each_size_gets_a_plan_if_nothing_compiles_for_all(inductor, monkeypatch):
    def wrong(outputs):
        return [output + 1 for output in outputs]

    monkeypatch.setattr(compiling, "_MOST_FIXED_PLANS", 2)
    inductor.scripts += [wrong, wrong]
    fast = compiled(lambda x: x.sin() * 2, dynamic=True)
    with pytest.warns(UserWarning, match="sizes that vary could not be compiled"):
        for rows in (3, 4, 3, 5, 6):
            x = torch.randn(rows)
            assert_close(fast(x), x.sin() * 2)
    assert taken(fast) == [("eager", 2), ("default plan", 2), ("default plan", 1)]


def test_a_size_that_fails_a_moves_guard_gets_another_plan(inductor, monkeypatch):
    plan_for = planning.default_plan

    def asking(call):
        plan = plan_for(call)
        sizes = call.signature.open.guarded
        bool(sizes.size(sizes.symbols[0]) < 10)
        return plan

    monkeypatch.setattr(planning, "default_plan", asking)
    fast = compiled(lambda x: x.sin() + 1, dynamic=True)
    for rows in (4, 20, 9, 10, 30):
        fast(torch.ones(rows))
    assert taken(fast) == [("default plan", 2), ("default plan", 3)]


def test_only_a_move_is_spared_a_guard_on_equal_sizes():
    for is_tracing in (True, False):
        sizes = GuardedSizes({"rows": (2, 100)}, [12])
        sizes.is_tracing = is_tracing
        rows = sizes.size(sizes.symbols[0])
        assert bool(rows == 13) is False
        assert bool(rows // 4 == 1) is False
        holds = sizes.guard_test()
        assert [holds([number]) for number in (12, 13, 5, 101)] == [True, not is_tracing, False, False]


@pytest.mark.parametrize("is_late", [False, True])
def test_inductor_takes_over_for_all_sizes(is_late, inductor):
    is_broken = not is_late
    inductor.scripts = [lambda outputs: 1 / 0 if is_broken else outputs]
    fast = compiled(lambda x: x.sin() + x.shape[0], dynamic=True)
    with pytest.warns(UserWarning, match="the default plan failed"):
        for rows in (3, 4, 5, 6):
            assert_close(fast(torch.zeros(rows)), torch.full([rows], float(rows)))
            is_broken = True
    assert taken(fast) == ([("default plan", 1), ("Inductor", 2), ("eager", 1)] if is_late else [("Inductor", 4)])
    assert len(inductor.options) == 2


def test_a_plan_for_hopper_has_kernels_that_take_any_size(monkeypatch):
    calls = []

    def planning_backend(module, inputs):
        graph = DynamoGraph(module, inputs)
        return lambda *given: calls.extend(GraphCall(graph, given, is_open) for is_open in (False, True, True)) or [x]

    x, mask = batch_of(3, 70, 128)
    x = x.half()
    for tensor in (x, mask):
        torch._dynamo.mark_dynamic(tensor, [0, 1])
    torch.compile(Layer(128).half(), backend=planning_backend)(x, mask)
    looked_up = []
    monkeypatch.setattr(KernelTable, "times", lambda self, sites: looked_up.append(set(sites)) or {})
    planning.default_plan(calls[0], described_target(90))
    cold = planning.default_plan(calls[1], described_target(90))
    assert len(looked_up[0] & looked_up[1]) == 2
    assert [site.kernel for site in cold.sites] == ["library", "hopper_gemm"]  # the first is small, and has only a bias
    assert "_scaled_dot_product_efficient_attention" in cold.source.files[cold.source.entry]
    assert "cuda_graph" not in cold.recipe
    holds = calls[1].signature.open.guard_test()
    assert all(holds([batch, length]) for batch in (2, 3, 128) for length in (2, 8, 64, 70, 384, 5000))
    times = {PLAIN: 1e-5, '{"triton_gemm":{}}': 1e-6}  # the quicker one is built for one size
    monkeypatch.setattr(KernelTable, "times", lambda self, sites: dict.fromkeys(sites, times))
    warm = planning.default_plan(calls[2], described_target(90))
    assert [site.kernel for site in warm.sites] == ["library"] * 2


def cuda_graphs(model):
    return sum(route.cuda_graphs for graph in kernelarc.explain(model).graphs for route in graph.routes)


@pytest.mark.gpu
@pytest.mark.parametrize("is_masked", [False, True])
def test_on_a_gpu_sizes_are_replayed(is_masked, monkeypatch):
    monkeypatch.setattr(replays, "MOST_GRAPHS", 4)
    layer = Layer(128).cuda().half()
    fast = compiled(layer, dynamic=True)
    found = []
    expected = []
    for turn in range(6):
        if turn == 4:  # in place, and then at other addresses
            layer.out.weight.mul_(2)
        if turn == 5:
            layer.out.weight.data = layer.out.weight * -1
        for size in [(3, 70), (9, 16), (2, 301), (40, 33), (5, 64)]:
            x, mask = batch_of(*size, 128)
            inputs = (x.cuda().half(), mask.cuda() if is_masked else None)
            found.append(fast(*inputs))
            expected.append(layer(*inputs))
        torch.cuda.synchronize()
    assert_close(found, expected, atol=1e-2, rtol=1e-2)
    assert taken(fast) == [("default plan", 30)]
    assert cuda_graphs(fast) == 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dynamic", "mode"), [(True, torch.no_grad), (True, torch.inference_mode), (False, torch.no_grad)]
)
def test_on_a_gpu_a_replay_updates_once_and_returns_views(dynamic, mode):
    def step(cache, x):
        cache[: x.shape[0]] += x.sum(1)
        both = x.sin() * 2
        return both[0], both[1:], x[1], cache[:2]

    fast = compiled(step, dynamic=dynamic)
    caches = [torch.zeros(64, device="cuda") for _ in range(2)]
    for _ in range(6):
        x = torch.randn(5, 7, device="cuda")
        with mode():
            found = fast(caches[0], x)
        assert_close([found, caches[0]], [step(caches[1], x), caches[1]])
        assert [found[2].data_ptr(), found[3].data_ptr()] == [x[1].data_ptr(), caches[0].data_ptr()]
        assert found[1].data_ptr() == found[0].data_ptr() + found[0].nbytes
    assert taken(fast) == [("default plan", 6)]
    assert cuda_graphs(fast) == (1 if dynamic else 0)


@pytest.mark.gpu
def test_on_a_gpu_a_failed_capture_costs_only_the_graph():
    @torch.library.custom_op("test_sizes::waiting", mutates_args=())
    def waiting(x: torch.Tensor) -> torch.Tensor:
        return x + x.max().item()

    waiting.register_fake(torch.empty_like)

    def function(x):
        return waiting(x.sin() * 2).cos() + 1

    fast = compiled(function, dynamic=True)
    for _ in range(6):
        x = torch.randn(5, 7, device="cuda")
        assert_close(fast(x), function(x), atol=1e-4, rtol=1e-4)
    assert taken(fast) == [("default plan", 6)]
    assert "could not be captured" in str(kernelarc.explain(fast))


def test_attention_leaves_cudnn_though_its_lengths_are_separate_symbols():
    """Compiled code marks the sizes of what it returns, so a cache's keys and values each get their own symbols."""
    sizes = GuardedSizes(dict.fromkeys(["batch", "other_batch", "keys", "values"], (2, 99)), [3, 3, 7, 7])
    batch, other_batch, keys, values = map(sizes.size, sizes.symbols)
    sizes.is_tracing = False
    program = Program(described_target(90), torch.fx.Graph(), sizes=sizes, has_guards=True)
    operands = [program.graph.placeholder(name) for name in ("query", "keys", "values")]
    with sizes.in_use():
        for node, (samples, rows) in zip(operands, [(batch, 1), (other_batch, keys), (batch, values)], strict=True):
            with sizes.fake_mode:
                node.meta["val"] = torch.empty(samples, 4, rows, 64, dtype=torch.half, device="meta")
        sdpa = torch.ops.aten.scaled_dot_product_attention.default
        program.graph.output(program.call(sdpa, *operands, like=operands[0].meta["val"]))
        assert PLAIN_ATTENTION.apply(program, {})
    assert "_scaled_dot_product_flash_attention" in str(program.graph)


@pytest.mark.gpu
def test_on_a_gpu_a_decoding_step_leaves_cudnn():
    def step(query, keys, values, mask):
        return F.scaled_dot_product_attention(query * 2, keys, values, mask[:, None, None]).sin() + 1

    def draw(batch, length):
        query, keys, values = (torch.randn(batch, 4, rows, 64).cuda().half() for rows in (2, length, length))
        return query, keys, values, batch_of(batch, length)[1].cuda()

    fast = compiled(step)
    for size in [(2, 38), (3, 51), (5, 64), (2, 38)]:
        inputs = draw(*size)
        for tensor, axes in zip(inputs, [[0], [0, 2], [0, 2], [0, 1]], strict=True):
            torch._dynamo.maybe_mark_dynamic(tensor, axes)
        assert_close(fast(*inputs), step(*inputs), atol=1e-2, rtol=1e-2)
    assert taken(fast) == [("default plan", 4)]
    assert "plain_attention" in str(kernelarc.explain(fast))
