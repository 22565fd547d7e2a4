"""However a plan runs Inductor, it raises, shares memory and hides NaN as eager does."""

import functools

import pytest
import torch

from kernelarc.runtime.inductor.aoti import compiled_ahead
from kernelarc.runtime.inductor.jit import compiled
from kernelarc.runtime.inductor.options import safe_options
from tests.compiler.test_exact_moves import assert_exact
from tests.support.helpers import load, problem, space_of

ROWS = 64
WAYS = {"compiled": compiled, "direct": functools.partial(compiled, direct=True), "ahead": compiled_ahead}


@pytest.fixture
def two_threads():
    """With one, Inductor writes no OpenMP region, and so nothing could abort."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def indexing(table, state, embedded, gathered, selected, indexed, scattered, put, divisor):
    made = torch.nn.functional.embedding(embedded, table) + table.gather(0, gathered[:, None].expand(-1, 512))
    made = made + table.index_select(0, selected) + table[indexed]
    made = made.scatter_add(0, scattered[:, None].expand(-1, 512), table)
    made = made + torch.div(table.int(), divisor[:, None], rounding_mode="trunc")
    updated = state.index_put((put,), made)
    state.copy_(updated)
    return made, updated


# The other ways take the same options, and each takes many seconds to build. A machine with a GPU has the time.
@pytest.mark.parametrize(
    "way", ["compiled", *(pytest.param(way, marks=pytest.mark.gpu) for way in ("direct", "ahead"))]
)
def test_a_bad_index_or_divisor_raises_on_a_cpu_and_writes_nothing(way, two_threads):
    def draw():
        return [
            torch.randn(ROWS, 512),
            torch.zeros(ROWS, 512),
            *(torch.randperm(ROWS) for _ in range(6)),
            torch.arange(ROWS) + 1,
        ]

    run = WAYS[way](mutates=True)(indexing)
    inputs = draw()
    inputs[5] -= ROWS  # only indexing counts from the end
    inputs[7] -= ROWS
    assert_exact(run, indexing, inputs, 1e-5, way)
    assert_exact(run, indexing, [inputs[0], inputs[0], *inputs[2:]], 1e-5, f"{way} with one tensor twice")
    wrongs = [(at, ROWS) for at in range(2, 8)] + [(2, -1), (3, -1), (4, -1), (5, -ROWS - 1), (6, -1), (8, 0)]
    words = "out of|ZeroDivisionError"
    if way == "ahead":  # a library prints the cause, and raises without it
        words += "|API call failed"
    for at, wrong in wrongs:
        for function in (indexing, run):
            inputs = draw()
            inputs[at][-3] = wrong
            with pytest.raises((IndexError, RuntimeError), match=words):
                function(*inputs)
        assert not inputs[1].any()


def test_a_filled_nan_stays_hidden_from_inductor_s_attention(device):
    def attend(q, k, v, keep):
        q, k, v = (x.permute(0, 2, 1, 3) for x in (q, k, v))
        scores = (q @ k.transpose(-2, -1)).div(torch.full((), 4.0, device=q.device))
        lowest = torch.full((), torch.finfo(q.dtype).min, device=q.device)
        return torch.where(keep, scores, lowest).softmax(-1) @ v

    q, k, v = torch.randn(3, 2, 16, 2, 16, device=device).unbind()
    keep = (torch.arange(16, device=device) < 12).expand(2, 1, 16, 16)
    k[:, 12:] = torch.nan
    with torch.no_grad():
        torch.testing.assert_close(compiled()(attend)(q, k, v, keep), attend(q, k, v, keep), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_a_wholly_masked_row_is_not_left_to_inductor_s_attention():
    def attend(q, k, v, mask):
        return torch.softmax(q @ k.transpose(-2, -1) / 8.0 + mask, dim=-1) @ v

    q, k, v = torch.randn(3, 2, 4, 128, 64, device="cuda", dtype=torch.bfloat16).unbind()
    mask = q.new_zeros(2, 1, 128, 128)
    mask[:, :, 100:] = torch.finfo(mask.dtype).min
    with torch.no_grad():
        torch.testing.assert_close(compiled()(attend)(q, k, v, mask), attend(q, k, v, mask), atol=0.03, rtol=0.02)


@pytest.mark.parametrize("recipe", [{"torch_compile": {}}, {"inductor": {}}, {"inductor": {"direct": True}}])
def test_every_plan_compiles_with_the_safe_options(recipe, tmp_path, monkeypatch):
    given = []

    def compile_fx(graph, examples, config_patches, **_):
        given.append(config_patches)
        return graph

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    _, space = space_of(problem("def run(x):\n    return x.sin() * 2", {"x": [8]}), torch.device("cpu"))
    load(space.render(recipe), tmp_path).run(torch.ones(8))
    [options] = given
    assert options["triton.mix_order_reduction"] is False and options.keys() == safe_options().keys()
