"""A campaign's winning kernels as entries for the library."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelarc.agents.sources import source_name
from kernelarc.campaign.site_kernels import proposals_of
from kernelarc.campaign.site_standings import Wins, site_wins, wins_of
from kernelarc.problem.candidate import Candidate, content_hash
from kernelarc.problem.errors import InputError, MachineError, one_line
from kernelarc.store.folder import Store
from kernelarc.store.library import (
    MAX_CONCLUSIONS,
    MAX_MEASUREMENTS,
    Card,
    Entry,
    Measurement,
    add_entry,
    read_libraries,
)
from kernelarc.store.names import LIBRARY_AGENT, is_as_written
from kernelarc.store.records import EarlierConclusion, SiteRecord, WholeGraph

_AS_A_SITE = '''

_whole = {function}


def run({parameters}):
    """Takes its arguments as a site's kernel does."""
    return _whole({arguments})
'''


def _conclusions(store: Store, wins: Wins) -> tuple[EarlierConclusion, ...]:
    """Those on authors' sources, after what this campaign has inherited."""
    found = [
        EarlierConclusion(kind=one.kind, label=one.label, reflection=one.reflection, device=wins.setup.device)
        for one in store.conclusions(wins.setup_id)
        if one and is_as_written(one.recipe) and one.agent != LIBRARY_AGENT
    ]
    return tuple(dict.fromkeys([*store.earlier_conclusions(), *found]))[-MAX_CONCLUSIONS:]


def _as_a_site(kernel: Candidate, whole: WholeGraph) -> Candidate:
    ending = _AS_A_SITE.format(function=kernel.function, parameters=whole.parameters, arguments=whole.arguments)
    return Candidate(files=kernel.files | {kernel.entry: kernel.files[kernel.entry] + ending}, entry=kernel.entry)


def _entries(store: Store, wins: Wins, graph: SiteRecord | WholeGraph, shapes: Sequence[int]) -> Iterator[Entry]:
    """Yields one for each source that holds any of these shapes."""
    problem = store.problem()
    assert problem
    held = {shape: holder for shape, holder in wins.held.items() if shape in shapes}
    for name in dict.fromkeys(name for holder in held.values() for name in holder.recipe):
        kernel = store.source(name)
        if kernel.destination_passing:
            continue
        if isinstance(graph, WholeGraph):
            kernel = _as_a_site(kernel, graph)
        evidence = [
            Measurement(
                device=wins.setup.device,
                inputs=wins.setup.shapes[shape].label,
                knobs=holder.recipe[name],
                seconds=wins.standings.times[shape],
                built_in_seconds=wins.built_in[shape],
            )
            for shape, holder in sorted(held.items())
            if name in holder.recipe
        ]
        first = wins.written.get(name) or next(holder for holder in held.values() if name in holder.recipe)
        card = Card(
            author=first.agent,
            idea=first.hypothesis,
            files=tuple(sorted(kernel.files)),
            entry=kernel.entry,
            function=kernel.function,
            evidence=tuple(evidence[:MAX_MEASUREMENTS]),
            conclusions=_conclusions(store, wins),
            structure=graph.structure,
        )
        reference = graph.reference if isinstance(graph, WholeGraph) else problem.reference
        yield Entry(f"{graph.name}-{content_hash(source_name(kernel), 6)}", card, kernel, reference)


def entries_of(store: Store) -> list[Entry]:
    """Returns the authors' kernels that lead on a site, or on the whole problem."""
    found = [entry for site, own, wins in site_wins(store) for entry in _entries(own, wins, site, list(wins.held))]
    if wins := wins_of(store):
        found += [entry for whole in store.whole_graphs() for entry in _entries(store, wins, whole, whole.shapes)]
    return found


def _identity(entry: Entry) -> tuple[str, ...]:
    return entry.card.structure.key, *proposals_of(entry)[0].recipe


def keep_in_library(store: Store, libraries: Sequence[Path]) -> Iterator[str]:
    """Adds the campaign's kernels to the first library, and yields notes for the log. No fault here ends a campaign."""
    try:
        own = {_identity(entry): entry for entry in read_libraries(libraries[:1])}
        elsewhere = set(map(_identity, read_libraries(libraries[1:])))
        for entry in entries_of(store):
            if known := own.get(_identity(entry)):
                add_entry(libraries[0], known._replace(card=entry.card))
            elif _identity(entry) not in elsewhere:
                add_entry(libraries[0], entry)
                yield f"{entry.card.author}'s kernel is in the library, as {libraries[0] / entry.name}"
    except (InputError, MachineError, ValueError) as error:
        yield f"not all kernels have entered the library: {one_line(error)}"
