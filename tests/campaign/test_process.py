"""A campaign in a process of its own, whose search is scripted."""

import pytest

from kernelarc.campaign.process import optimize_apart
from kernelarc.campaign.settings import Settings
from kernelarc.problem.errors import InputError, MachineError
from kernelarc.store.ownership import own_campaign
from tests.support.helpers import problem, source

SCRIPTED = """
    import os, sys, types
    import kernelarc.campaign
    from kernelarc.problem.errors import InputError
    from kernelarc.store.records import Event

    def optimize(problem, folder, settings, observer, began):
        print("kernelarc: printed by the reference é")
        observer.announce(Event(seconds=0, agent="campaign", kind="note", text=f"seed {{settings.seed}}"))
        {ending}

    kernelarc.campaign.run = types.SimpleNamespace(optimize=optimize)
"""


@pytest.mark.parametrize(
    ("ending", "kind", "words"),
    [
        ("raise InputError('two\\nlines')", InputError, "^two\nlines$"),
        ("os._exit(2)", MachineError, "status 2; its verdicts are in"),
    ],
)
def test_events_output_and_errors_keep_their_kinds(ending, kind, words, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(source(SCRIPTED.format(ending=ending)))
    monkeypatch.syspath_prepend(tmp_path)
    with own_campaign(tmp_path / "campaign", lambda: None) as store:
        store.save_problem(problem("def run(x):\n    return x", {"x": [2]}))
    events = []
    output = []
    with pytest.raises(kind, match=words):
        optimize_apart(tmp_path / "campaign", Settings(seed=7), events.append, output.append)
    assert [event.text for event in events] == ["seed 7"]
    assert "".join(output) == "kernelarc: printed by the reference é\n"
