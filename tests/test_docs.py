"""The manual's links lead somewhere, and its lists of moves agree with the code."""

import collections
import re
from pathlib import Path

import pytest

from kernelarc.agents.pipeline import MOVES
from kernelarc.compiler.sites import SITES

REPOSITORY = Path(__file__).parents[1]
PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")])


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """Returns the page's headings as GitHub spells them in links."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            assert anchor in anchors_of(target), link


def names_in(text):
    return frozenset(re.findall(r"`(\w+)`", text))


@pytest.fixture
def section_on_moves():
    return prose_of(REPOSITORY / "docs/search.md").partition("## Moves\n")[2].partition("\n## ")[0]


def test_the_table_lists_every_move(section_on_moves):
    cells = re.findall(r"(?m)^\|[\w -]+\| (`.+?`) \|", section_on_moves)
    assert names_in(" ".join(cells)) == MOVES.keys() - {SITES}


def test_the_groups_are_the_moves_that_exclude_each_other(section_on_moves):
    slots = collections.defaultdict(set)
    for move in MOVES.values():
        if move.slot:
            slots[move.slot].add(move.name)
    groups = re.findall(r"(?m)^- .+$", section_on_moves)
    assert set(map(names_in, groups)) == set(map(frozenset, slots.values()))
