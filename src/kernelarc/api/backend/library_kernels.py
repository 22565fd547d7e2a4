"""The library's kernels in a default plan. The guard judges each on its site first, and the kernel table remembers."""

import functools
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

from kernelarc.campaign.cutting import Cutter, Graph
from kernelarc.campaign.process import optimize_apart
from kernelarc.campaign.settings import Settings
from kernelarc.campaign.site_kernels import choices_of, proposals_of, source_of
from kernelarc.campaign.site_standings import site_folder, wins_of
from kernelarc.capture.graph import GraphCall
from kernelarc.compiler.program import Program
from kernelarc.compiler.sites import SITES
from kernelarc.compiler.sites.authored import AuthoredKernels
from kernelarc.problem.cache import private_cache
from kernelarc.problem.candidate import Candidate, content_hash
from kernelarc.problem.errors import one_line
from kernelarc.problem.recipe import Knobs, Recipe
from kernelarc.runtime.flags import read_flags
from kernelarc.store.folder import read_campaign
from kernelarc.store.kernel_table import KernelTable
from kernelarc.store.library import Entry, add_entry, entries_for, named_libraries, read_libraries

_BUILT_IN = "{}"  # the choice where no kernel has won


def _judged(cutter: Cutter, entries: Sequence[Entry], call: GraphCall) -> dict[str, str]:
    """Returns the choice for each place's key. The site's campaign runs in another process, and is then deleted."""
    with tempfile.TemporaryDirectory(dir=private_cache("searches")) as scratch:
        site = cutter.cut(entries[0].card.structure, Path(scratch))
        assert site
        print(f"KernelArc judges the library's kernels for {site.name} at these sizes, once", file=sys.stderr)
        folder = site_folder(Path(scratch), site.name)
        library = Path(scratch, "library")  # what is judged must be what was read, even if the files have changed since
        for entry in entries:
            add_entry(library, entry)
        settings = Settings(candidates=0, device=str(call.device), libraries=(library,))
        optimize_apart(folder, settings, lambda _: None, lambda _: None)
        with read_campaign(folder) as store:
            wins = wins_of(store)
    assert wins
    return dict.fromkeys(site.keys, _BUILT_IN) | choices_of(site, wins)


def _choices(cutter: Cutter, entries: Sequence[Entry], call: GraphCall, table: KernelTable) -> Knobs:
    """`entries` have one structure. A verdict holds for as long as their sources and knobs stay the same."""
    structure = entries[0].card.structure
    rivals = [proposal.candidate.id for entry in entries for proposal in proposals_of(entry)]
    rows = {place.key: content_hash(repr([place.key, sorted(rivals)]), 16) for _, place, _ in cutter.sizes(structure)}
    known = table.times(rows.values())
    choices = {key: min(known[row]) for key, row in rows.items() if len(known.get(row, ())) == 1}
    if choices.keys() != rows.keys():
        for key, choice in _judged(cutter, entries, call).items():
            if key not in choices:
                choices[key] = choice
                table.add(rows[key], {choice: 0.0})
    return {key: choice for key, choice in choices.items() if choice != _BUILT_IN}


def _claims_its_name(entry: Entry, sources: dict[str, Candidate]) -> bool:
    """Sources that differ in comments or in the CUDA helper share a name, so only the first is judged and used."""
    written = proposals_of(entry)[0]
    [name] = written.recipe
    return sources.setdefault(name, written.candidate).id == written.candidate.id


def library_recipe(call: GraphCall, program: Program, table: KernelTable) -> Recipe:
    """Returns the kernels that have beaten the built-in plan on the program's sites, and offers them to it."""
    if not (libraries := named_libraries()):
        return {}
    try:
        entries = read_libraries(libraries)
        graph = Graph(program, functools.partial(call.signature.arrange, call.inputs))
        cutter = Cutter([graph], call.signature.parameters, read_flags())
        structures = list(filter(cutter.sizes, dict.fromkeys(entry.card.structure for entry in entries)))
        choices: Knobs = {}
        sources: dict[str, Candidate] = {}
        for structure in structures:
            if own := [entry for entry in entries_for(entries, structure) if _claims_its_name(entry, sources)]:
                choices |= _choices(cutter, own, call, table)
    except Exception as error:
        warnings.warn(f"KernelArc plans this graph without the library: {one_line(error)}", stacklevel=2)
        return {}
    AuthoredKernels(structures, functools.partial(source_of, sources.__getitem__)).offer_to([program])
    return {SITES: choices} if choices else {}
