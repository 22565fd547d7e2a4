"""The move that puts the QR kernels in a plan."""

import re
from pathlib import Path

import torch

from kernelarc.agents.authors.intake import make_proposal
from kernelarc.device.target import described_target
from kernelarc.kernels.qr import strips, tuning
from kernelarc.problem.candidate import Candidate, load_candidate
from tests.support.helpers import load, problem, space_of

BOTH_KINDS = """
def run(x):
    return torch.geqrf(x * 2)[0].triu() + torch.linalg.qr(x, mode="complete").R
"""


def test_the_move_finds_qr_by_structure_and_carries_its_kernels(device, tmp_path):
    example = problem(BOTH_KINDS, {"x": [3, 20, 20]})
    assert "householder_qr" not in space_of(example, device, described_target(80))[1].knobs
    reference, space = space_of(example, device, None if device.type == "cuda" else described_target(90))
    rendered = space.render({"householder_qr": space.priors["householder_qr"][0] | {"precision": "fast"}})
    assert (
        "householder.exact_geqrf(" in rendered.files["solution.py"]
        and "mode='complete'" in rendered.files["solution.py"]
    )
    solution = load(rendered, tmp_path)
    x = torch.randn(3, 20, 20, device=device)
    torch.testing.assert_close(solution.plan_0(x), reference.function(x), atol=1e-3, rtol=1e-3)
    assert "registers" in solution.householder.small._built(8, 8, True, True)[0].resources
    assert "registers" in solution.householder.medium._built(3, 1)[0].resources
    assert "registers" in solution.householder.stacked._built().resources
    assert "registers" in solution.householder.narrow._built("lengthen").resources
    resubmitted = load_candidate(tmp_path / rendered.id)  # as an outside agent that builds on it would
    for files in (rendered.files, resubmitted.files):
        assert {path.name for path in Path(strips.__file__).parent.glob("*.cu*")} <= {Path(name).name for name in files}


def test_an_edited_copy_of_the_kernels_is_not_taken_for_the_original(device, tmp_path):
    space = space_of(problem(BOTH_KINDS, {"x": [3, 20, 20]}), device, described_target(90))[1]
    original = space.render({"householder_qr": space.priors["householder_qr"][0]})
    assert make_proposal(original, "").candidate == original
    assert load(original, tmp_path).householder.narrow.WIDEST == 64
    for width in (63, 62):
        files = {path: re.sub(r"WIDEST = 6\d", f"WIDEST = {width}", text) for path, text in original.files.items()}
        original = make_proposal(Candidate(files=files), "").candidate
        assert width == load(original, tmp_path).householder.narrow.WIDEST


def test_strict_precision_keeps_the_lossy_knobs_out_of_the_search(device):
    example = problem("def run(x):\n    return torch.geqrf(x)[0]", {"x": [3, 20, 20]})
    free, strict = (space_of(example, device, described_target(90), strict=on)[1] for on in (False, True))
    assert "inductor" not in free.knobs  # it would only call the same library
    lossy = [prior for prior in free.priors["householder_qr"] if free.loses_precision({"householder_qr": prior})]
    assert len(lossy) == len(tuning.LOSSY)
    assert strict.priors["householder_qr"] == [prior for prior in free.priors["householder_qr"] if prior not in lossy]
    assert all(len(strict.knobs["householder_qr"][name]) == 1 for name in tuning.LOSSY)
