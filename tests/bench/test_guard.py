"""The candidates of `kernelarc bench guard`."""

from unittest import mock

from kernelarc.bench import guard
from kernelarc.runtime.torch_compat import measuring


def test_the_incumbent_idles_on_a_gpu(monkeypatch):
    spun = []
    monkeypatch.setattr(measuring, "spin", spun.append)
    module = {}
    exec(guard._submission(idle=1e-6).candidate.files["solution.py"], module)
    module["run"](mock.MagicMock(is_cuda=True), mock.MagicMock())
    assert spun == [2000]
