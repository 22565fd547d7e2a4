"""Inductor's code as a library. A build takes ten seconds, so each one is put to several uses."""

import subprocess
import sys

import pytest
import torch

from kernelarc.runtime.dispatch.tree import share_memory
from kernelarc.runtime.inductor import aoti
from tests.support.helpers import source

SCRIPT = """
    import sys
    from kernelarc.runtime.inductor.aoti import compiled_ahead

    def step(past, new, kept):
        kept["count"].add_(1)
        joined = torch.cat([past, new])
        scores = (joined @ kept["weight"].T).softmax(0)
        return {"twice": (scores, scores), "given": [kept["count"], None], "joined": joined}

    def counted(*inputs):
        calls.append(1)
        return step(*inputs)

    device, calls = sys.argv[1], []
    built = compiled_ahead({0: [0]}, mutates=True)(counted)

    def agrees(past):
        new, weight, count = (torch.randn(shape, device=device) for shape in ((1, 8), (5, 8), (3,)))
        expected = step(past, new, {"weight": weight, "count": count.clone()})
        del calls[:]
        torch.testing.assert_close(found := built(past, new, {"weight": weight, "count": count}), expected)
        assert found["given"][0] is count and count._version
        return not calls

    agrees(torch.randn(11, 8, device=device)[2:])  # as the guard's inputs do, it lies within a larger tensor
    with torch.inference_mode(False):
        print([agrees(torch.randn(rows, 8, device=device)) for rows in (9, 2, 77, 1, 0)], end=" ")
    print(agrees(torch.randn(9, 8, device=device)[4:]), end=" ")
    print(agrees(torch.randn(8, 9, device=device).T), "torch._inductor.compile_fx" in sys.modules)
"""


def test_a_library_serves_the_sizes_that_it_was_built_for_and_loads_without_the_compiler(device, tmp_path):
    (script := tmp_path / "script.py").write_text(source(SCRIPT))
    for compiles in (True, False):
        finished = subprocess.run([sys.executable, script, str(device)], capture_output=True, text=True)
        assert finished.stdout == f"[True, True, True, False, False] True False {compiles}\n", finished.stderr


def test_a_view_that_must_show_updates_is_refused():
    with pytest.raises(RuntimeError, match="a copy for a view"):
        aoti.compiled_ahead(mutates=True)(lambda x: x.add_(1).T)(torch.zeros(2, 3))


def test_with_compiling_switched_off_it_is_the_function_itself(monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    assert aoti.compiled_ahead()(torch.sin) is torch.sin


def test_shared_memory_is_told_from_neighbouring_memory():
    x = torch.zeros(4, 6)
    assert not share_memory([x[:2], x[2:], x[1:1], torch.zeros(3).expand(9, 3)])
    assert share_memory([x[2:], x[:3]]) and share_memory([x[:, 0], x[3]]) and share_memory([x, x])
