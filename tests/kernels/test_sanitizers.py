"""The kernels of a decoding step under compute-sanitizer, which runs this module as a program."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

from kernelarc import ops
from kernelarc.guard.tools.process import find_tool
from kernelarc.kernels.attention import decoding
from kernelarc.kernels.sampling.truncation import Truncation
from kernelarc.kernels.thin import thin
from tests.kernels import test_decoding_attention as attention
from tests.kernels import test_sampling, test_thin

FINISHED = "all kernels ran"


def thin_matmuls():
    for case in test_thin.CASES.values():  # with so little room, every stage is refilled
        thin.linears(**case(device="cuda"), knobs=thin.Knobs(kilobytes=4), early=True)
    gated = {"norm": test_thin.LLAMA, "gated": True, "activation": "silu"}
    for rows in (1, 8):
        thin.linears(**test_thin.drawn(rows, (2200, 2200), 2048, "biases", device="cuda", **gated), early=True)


def attentions():
    small = [case for case in attention.CASES if isinstance(case, attention.Case)]
    usual = [attention.Case(1, 2, 4, 64, 355, rotated=64), attention.Case(1, 1, 4, 256, 512, write="shift")]
    for case in small + usual:
        given = tree_map_only(torch.Tensor, torch.Tensor.cuda, attention.drawn(case, "cpu", 1))
        if case.write != "shift":
            given["spans"] = decoding.find_spans(given["mask"], -math.inf, 1e4)
        attend = decoding.append_and_attend if case.write else decoding.attend
        attend(**given, split=case.split, early=True)
    for requests in ([(1, 400), (1, 0), (1, 41)], [(2, 101), (5, 3)]):
        inputs, last = attention.batch("cuda", requests, **attention.PAGED)
        attention.attend_to_pages(inputs, last, attention.IN_PARTS, has_offsets=True)


def sampling():
    logits = test_sampling.logits_of("flat", 2, 5003, torch.bfloat16, "cuda")
    Truncation(logits, 0.7, 50, 0.9).launch()
    test_sampling.drawn(logits, 0.7)
    test_sampling.drawn(logits, None)


def fp4_products():
    for m, n, k in ((1, 72, 3072), (19, 67, 1152), (130, 200, 640)):
        x, weight = (ops.quantise_fp4(torch.randn(rows, k, device="cuda")) for rows in (m, n))
        ops.fp4_matmul(x, weight, bias=torch.randn(n, device="cuda"))


PARTS = {part.__name__: part for part in (thin_matmuls, attentions, sampling, fp4_products)}


@pytest.mark.gpu
@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_a_sanitizer_finds_nothing(tool, part):
    sanitizer = find_tool("compute-sanitizer")
    if not sanitizer:
        pytest.skip("needs compute-sanitizer")
    options = ["--tool", tool, "--report-api-errors", "no", "--error-exitcode", "1", "--print-limit", "5"]
    options += ["--kernel-name-exclude", "kns=at6native"]  # PyTorch's own
    finished = subprocess.run(
        [sanitizer, *options, sys.executable, "-m", __name__, part],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # or a large block would hide an overrun
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0 and FINISHED in finished.stdout, finished.stdout + finished.stderr


if __name__ == "__main__":
    PARTS[sys.argv[1]]()
    torch.cuda.synchronize()
    print(FINISHED)
