"""What a CUDA graph copies, and what it is pointed at."""

import ast
import threading

import pytest
import torch
import triton
import triton.language as tl

from kernelarc.device.target import described_target
from kernelarc.kernels.gemm import hopper
from kernelarc.runtime.cuda.capture import Capture
from kernelarc.runtime.cuda.cuda_graph import graphed, graphed_with_state
from kernelarc.runtime.dispatch.copies import Copier
from kernelarc.runtime.dispatch.tree import strided_copy
from tests.support.planning import plan

MEGABYTE = 1 << 20


def test_a_copier_takes_every_layout(device):
    def draw():
        alike = [torch.randn(2, 64, 64, device=device).transpose(0, 1) for _ in range(9)]
        small = [torch.randint(99, (size,), device=device) for size in (0, 1, 5)]
        return [*alike, *small, torch.randn(8, 8, device=device)[:, ::2], torch.randn(3, device=device).expand(4, 3)]

    for count in (12, 13, 14):
        targets = list(map(strided_copy, draw()[:count]))
        sources = draw()[:count]
        copier = Copier(targets)
        copier.copy(targets, sources)
        clones = copier.clone(sources)
        torch.testing.assert_close([targets, clones], [sources, sources], rtol=0, atol=0)
        assert [clone.stride() for clone in clones] == [source.clone().stride() for source in sources]


@pytest.mark.gpu
@pytest.mark.parametrize("product", [torch.matmul, hopper.matmul])
@pytest.mark.parametrize("columns", [16384, 16000])
def test_a_large_output_is_written_where_the_caller_gets_it(product, columns):
    def function(x, weight):
        hidden = x.tanh()
        logits = product(hidden, weight.T)
        return logits, hidden, logits

    weight = torch.randn(columns, 64, device="cuda", dtype=torch.bfloat16)
    draws = torch.randn(3, 2048, 64, device="cuda", dtype=torch.bfloat16).unbind()
    replay = graphed(function)
    outputs = [replay(x, weight) for x in draws]  # all queued before any has run
    torch.testing.assert_close(outputs, [function(x, weight) for x in draws], rtol=0, atol=0)
    assert Capture(function, (draws[0], weight), written=[], weights=set()).moved_outputs
    logits, _, again = outputs[0]
    assert logits is again
    assert not logits.new_empty(0).set_(logits.untyped_storage())[logits.numel() :].any()


@pytest.mark.gpu
@pytest.mark.parametrize("temporary", [32, 64, 128])
def test_a_large_output_may_lie_where_a_temporary_did(temporary):
    def function(x):
        total = x.repeat(temporary // 4).cos()[::4096].sum()
        return x.repeat(16).add_(total)

    replay = graphed(function)
    draws = torch.randn(3, MEGABYTE, device="cuda").unbind()
    torch.testing.assert_close(list(map(replay, draws)), list(map(function, draws)), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_capture_that_knows_the_state_copies_no_weight():
    def step(x, weights):
        weights["cache"].add_(x)
        weights["count"].add_(1)
        return weights["cache"] * weights["table"][:64]

    replay = graphed_with_state(lambda x, weights: [weights["cache"], weights["count"]])(step)
    x = torch.randn(64, device="cuda")
    table = torch.randn(16 * MEGABYTE, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        weights = {"cache": torch.zeros_like(x), "table": table, "count": torch.zeros(1, device="cuda").long()}
        outputs = [replay(x, weights) for _ in range(2)]
        torch.testing.assert_close(outputs, [x * table[:64], 2 * x * table[:64]])
        assert weights["count"] == 2
    assert torch.cuda.max_memory_allocated() - before < table.nbytes / 2


@triton.jit(do_not_specialize=["eighth"])
def _read_hidden(eighth, found):
    tl.store(found, tl.load((eighth * 8).to(tl.pointer_type(tl.int64))))


@pytest.mark.gpu
@pytest.mark.parametrize(("start", "copied"), [(5, [1]), (0, [0, 1])])
def test_a_counter_is_updated_in_place_once_a_trial_can_show_that_no_kernel_hides_it(start, copied):
    def step(count, hidden):
        _read_hidden[1,](hidden.data_ptr() // 8, found := torch.empty_like(hidden))
        hidden.add_(1)
        return count.add_(1) * 100 + found

    def counters(*values):
        return [torch.tensor(value, device="cuda") for value in values]

    capture = Capture(step, tuple(counters(start, start)), written=[0, 1], weights=set())
    assert list(capture.copies) == copied
    for given in (counters(1, 7), torch.tensor([1, 7], device="cuda").unbind()):
        assert [capture(given).item() for _ in range(2)] == [207, 308]
        assert [counter.item() for counter in given] == [3, 9]


@pytest.mark.gpu
def test_threads_on_one_stream_share_a_graph():
    runs = []
    found = {}

    @graphed
    def function(x, rows):
        runs.append(None)
        return (x * 2)[rows]

    def serve(number):
        found[number] = [function(x, rows) for x, rows in draws[number]]

    draws = [[(torch.randn(64, device="cuda"), torch.randperm(64, device="cuda")) for _ in range(50)] for _ in range(4)]
    function(*draws[0][0])
    runs.clear()
    threads = [threading.Thread(target=serve, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not runs
    for number, own in enumerate(draws):
        torch.testing.assert_close(found[number], [(x * 2)[rows] for x, rows in own])


@pytest.mark.gpu
def test_each_set_of_weights_gets_a_graph_and_all_share_their_memory():
    runs = []

    def layer(x, weights):
        runs.append(None)
        return (x * weights["scale"]).tanh().add(weights["shift"]).flip(0)

    def model(step):
        hidden = x
        for weights in layers:
            hidden = step(hidden, weights)
        return hidden

    x = torch.randn(2 * MEGABYTE, device="cuda")
    layers = [{name: torch.randn(1, device="cuda") for name in ("scale", "shift")} for _ in range(24)]
    expected = model(layer)
    replay = graphed(layer)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.testing.assert_close([model(replay), model(replay)], [expected] * 2)
    runs.clear()
    torch.testing.assert_close(model(replay), expected)
    assert not runs
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < len(layers) * x.nbytes * 0.75


def test_a_plan_names_its_state_for_the_capture():
    class Counters(torch.nn.Module):
        def __init__(self):
            super().__init__()
            for number in range(12):
                self.register_buffer(f"total_{number}", torch.zeros(4))
            self.scale = torch.nn.Parameter(torch.ones(4))

        def forward(self, x):
            for total in self.buffers():
                x = total.add_(x * self.scale).sin()
            return x

    with torch.no_grad():
        space = plan(Counters(), torch.ones(4), target=described_target(90)).space
    source = space.render({"cuda_graph": {}}).files["solution.py"]
    [function] = [one for one in ast.parse(source).body if getattr(one, "name", "") == "plan_0"]
    state_in = eval(ast.unparse(function.decorator_list[0].args[0]))
    names = [f"total_{number}" for number in range(12)]
    assert sorted(state_in(None, {name: name for name in [*names, "scale"]})) == sorted(names)
    assert max(map(len, source.splitlines())) <= 120
