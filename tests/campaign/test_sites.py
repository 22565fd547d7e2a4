"""Authors on sites, and their kernels in later campaigns and backend calls, under a scripted judge."""

import asyncio
import json
import shutil

import pytest
import torch
from typer.testing import CliRunner

import kernelarc
from kernelarc.api.backend import library_kernels
from kernelarc.campaign.settings import Authors
from kernelarc.cli.main import app
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError
from kernelarc.report.page import render
from kernelarc.store.folder import read_campaign
from kernelarc.store.library import VARIABLE, read_libraries
from kernelarc.store.names import holds_a_source
from tests.support.backend import compiled
from tests.support.helpers import problem
from tests.support.providers import serve
from tests.support.scripted_judge import optimize, script_the_judge

LAYERS = """
def run(x, first, second):
    for weight in (first, second):
        groups = (x @ weight).reshape(len(x), -1, {group})
        x = groups.sort(-1).values[..., -1].tanh()
    return x
"""
# It is wrong for groups of more than 8.
KERNEL = """KNOBS = {"SECONDS": [0.5, 0.25]}
SECONDS = 0.5
def run(x, shape):
    return x.reshape(shape)[..., :8].amax(-1).tanh()
"""


def layers(rows, group):
    return problem(LAYERS.format(group=group), {"x": [rows, 6], "first": [6, 5 * group], "second": [5, 3 * group]})


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module", autouse=True)
def scripted(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        script_the_judge(patch, tmp_path_factory.mktemp("candidates"))
        yield


@pytest.fixture(scope="module")
def first(scripted, tmp_path_factory):
    """A campaign in which one outside agent has failed on the site and another has won, and its library."""
    folder = tmp_path_factory.mktemp("first")
    [site] = optimize(layers(7, 4), folder / "campaign", sites=1).sites
    said = {"brief": command("brief", folder / "campaign", "--agent", "ann", "--site", site.name)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(VARIABLE, str(folder / "library"))
        for agent, source in (("bob", KERNEL.replace("amax", "amin")), ("ann", KERNEL)):
            (folder / "solution.py").write_text(source)
            options = ["--agent", agent, "--site", site.name, "--idea", f"the idea of {agent}", "--json"]
            said[agent] = json.loads(command("submit", folder / "campaign", folder, *options))
        said["drained"] = json.loads(command("drain", folder / "campaign", "--json"))
    return folder, site, said


def test_a_sites_kernel_goes_back_into_the_plan_and_into_the_library(first):
    folder, site, said = first
    assert (
        site.name.startswith("sort_tanh-")
        and site.places == 2
        and "# x = groups.sort(-1).values[..., -1].tanh()" in said["brief"]
    )
    assert f"--site {site.name} solution.py" in said["brief"]
    assert site.name in command("brief", folder / "campaign", "--agent", "ann")
    assert (said["bob"]["outcome"], said["bob"]["whole"]) == ("reject", None)
    assert said["ann"]["whole"] == "The whole now runs at 2.00x eager."
    drained = said["drained"]
    assert drained["final"] and drained["speedup"]["eager"] == 4
    won = {author["name"]: (author["candidates"], author["saved_seconds"]) for author in drained["authors"]}
    assert won == {"ann": (1, 1.5), "bob": (1, 0)}
    with read_campaign(folder / "campaign") as store:
        assert [holds_a_source(attempt.recipe) for attempt in store.attempts(1)] == [False, True, True]
        assert "<td>ann</td>" in render(store)
    [entry] = read_libraries([folder / "library"])
    assert entry.kernel.files == {"solution.py": KERNEL} and entry.card.gain == 4
    assert [one.kind for one in entry.card.conclusions] == ["trap", "win"]
    with pytest.raises(InputError, match=f"its sites are {site.name}"):
        command("brief", folder / "campaign", "--agent", "ann", "--site", "..")


def test_an_mcp_client_works_on_a_site(first, tmp_path, monkeypatch):
    mcp = pytest.importorskip("mcp")
    from kernelarc.cli import mcp_server

    async def command_here(*arguments):
        return command(*arguments)

    async def converse():
        async with mcp.Client(mcp_server.make_server(campaign)) as client:
            briefs = [await client.call_tool("brief", {"agent": "cid"} | own) for own in ({"site": site}, {})]
            files = {"solution.py": KERNEL.replace(":8", ":9")}
            await client.call_tool("submit", {"agent": "cid", "idea": "", "files": files, "queue": True, "site": site})
            return [brief.content[0].text for brief in briefs]

    site = first[1].name
    campaign = shutil.copytree(first[0] / "campaign", tmp_path / "campaign")
    monkeypatch.setattr(mcp_server, "_command", command_here)
    assert [f"Problem: {site}" in brief for brief in asyncio.run(converse())] == [True, False]
    with read_campaign(campaign) as whole, read_campaign(campaign / "sites" / site) as own:
        assert (len(whole.queue()), len(own.queue())) == (0, 1)


def test_a_later_campaign_judges_an_entry_at_its_own_sizes(first, tmp_path):
    library = shutil.copytree(first[0] / "library", tmp_path / "library")
    assert not optimize(layers(9, 3), tmp_path / "without").sites
    suited = optimize(layers(9, 3), tmp_path / "suited", libraries=(library,))
    assert suited.speedup["eager"] == 4 and suited.sites[0].authors == ["kernel-library"]
    [entry] = read_libraries([library])
    assert (entry.card.author, len(entry.card.evidence)) == ("ann", 4)
    unsuited = optimize(layers(40, 16), tmp_path / "unsuited", libraries=(library,))
    assert unsuited.speedup["eager"] == 1 and not unsuited.candidates
    brief = command("brief", tmp_path / "unsuited", "--agent", "cid", "--site", unsuited.sites[0].name)
    assert ": the idea of bob; " in brief.partition("earlier campaigns")[2]


def test_a_kernel_for_a_whole_problem_is_found_inside_another(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(tmp_path / "library"))
    reference = "def run(shift, x):\n    return (x + shift).sort(-1).values[..., -1]"
    optimize(problem(reference, {"shift": 2.5, "x": [3, 4]}), tmp_path / "whole")
    (tmp_path / "solution.py").write_text("SECONDS = 0.5\ndef run(shift, x):\n    return x.amax(-1) + shift\n")
    command("submit", tmp_path / "whole", tmp_path, "--agent", "ann")
    outer = problem("def run(x):\n    return (x.sin() + 2.5).sort(-1).values[..., -1].cos()", {"x": [6, 9]})
    assert optimize(outer, tmp_path / "outer").speedup["eager"] == 2
    assert len(read_libraries([tmp_path / "library"])) == 1


def test_models_work_on_sites_unattended_within_one_limit(tmp_path):
    pytest.importorskip("pydantic_ai")
    with serve(lambda _: f"Hypothesis: no sort\n```python\n{KERNEL}```") as server:
        authors = Authors(llm="vllm:any", address=server.address, count=1, max_dollars=0.1, price=(1, 100))
        summary = optimize(layers(7, 4), tmp_path, candidates=None, sites=1, authors=authors)
    [author] = summary.authors
    assert 0 < author.dollars == summary.cost.dollars <= 0.1 and author.tokens == summary.cost.tokens
    assert (author.name, author.saved_seconds, summary.speedup["eager"]) == ("llm-1", 1.5, 4)


@pytest.mark.parametrize(("group", "is_used"), [(2, True), (16, False)])
def test_the_backend_has_an_entry_judged_once_before_it_uses_it(first, tmp_path, monkeypatch, group, is_used):
    searches = []
    library = shutil.copytree(first[0] / "library", tmp_path / "library")
    [source] = library.glob("*/source/solution.py")

    def optimize_here(folder, settings, *_):
        written = source.read_text()
        source.write_text(KERNEL.replace(":8", ":"))  # an edit meanwhile, which is right at any size
        with read_campaign(folder) as store:
            searches.append(optimize(store.problem(), folder, libraries=settings.libraries))
        source.write_text(written)

    def layer(x, weight):
        return (x @ weight).reshape(len(x), -1, group).sort(-1).values[..., -1].tanh() + 1

    monkeypatch.setattr("kernelarc.api.backend.planning.DEFAULT_MOVES", ("in_place",))
    monkeypatch.setattr(library_kernels, "optimize_apart", optimize_here)
    monkeypatch.setenv(VARIABLE, str(library))
    torch.manual_seed(0)
    given = torch.randn(33, 5), torch.randn(5, 2 * group) / 8
    for _ in range(2):
        torch.compiler.reset()
        function = compiled(layer)
        torch.testing.assert_close(function(*given), layer(*given))
        assert ("source-" in str(kernelarc.explain(function))) == is_used
    assert len(searches) == 1
    if is_used:  # no verdict outlasts an edit
        source.write_text(KERNEL.replace("amax", "amin"))
        torch.compiler.reset()
        function = compiled(layer)
        torch.testing.assert_close(function(*given), layer(*given))
        assert len(searches) == 2 and "source-" not in str(kernelarc.explain(function))


def test_the_backend_uses_no_namesake_of_the_source_that_was_judged(first):
    [entry] = read_libraries([first[0] / "library"])
    other = entry._replace(kernel=Candidate(files=entry.kernel.files | {"kernelarc_cuda.py": "edited = True\n"}))
    sources = {}
    assert [library_kernels._claims_its_name(one, sources) for one in (entry, other, entry)] == [True, False, True]
