"""Finds a program's sites, and puts each one's chosen kernel in its place."""

import json
from collections.abc import Callable, Sequence

from torch.fx import Node
from torch.fx.node import map_arg

from kernelarc.compiler.ir import returned_nodes
from kernelarc.compiler.patterns.products import SETTLED
from kernelarc.compiler.program import Program
from kernelarc.compiler.sites.site import Site
from kernelarc.problem.recipe import Knobs, Recipe

SITES = "sites"  # the move. Its knobs are the keys of sites, and their values are recipes, as JSON


def find_sites(program: Program, kind: type[Site]) -> list[Site]:
    """Returns the sites in the order in which they run. A program for a shape bucket has none."""
    if program.is_bucketed and not (program.has_guards and kind.takes_any_size):
        return []
    return sorted((site for site in kind.find(program) if site.can_run_alone), key=lambda site: site.results[0])


def choice_text(choice: Recipe) -> str:
    return json.dumps(choice, sort_keys=True, separators=(",", ":"))


def use_choices(
    rewrite: Callable[[Program, Recipe], set[str]], program: Program, kind: type[Site], choices: Knobs
) -> bool:
    """Gives each site that has a choice that kernel, and keeps later moves from taking it. `rewrite` applies one.

    An empty choice is the plain library call.
    """
    chosen = [site for site in find_sites(program, kind) if site.key in choices]
    rewritten: dict[str, Program | None] = {}
    for site in chosen:
        if site.key not in rewritten:
            alone = site.alone(program)
            rewritten[site.key] = alone if rewrite(alone, json.loads(str(choices[site.key]))) else None
    for site in reversed(chosen):  # so that no input has been replaced before it is used
        if kernel := rewritten[site.key]:
            results = _inline(program, kernel, site.inputs, site.results[0])
            for old, new in zip(site.results, results, strict=True):
                program.replace(old, new)
        else:
            for root in site.roots:
                root.meta[SETTLED] = True
    if chosen:
        program.prune()
    return bool(chosen)


def _inline(program: Program, kernel: Program, inputs: Sequence[Node], before: Node) -> list[Node]:
    """Copies the calls of `kernel` into `program`, and returns its results there."""
    *nodes, output = kernel.nodes
    copies = dict(zip(nodes, inputs, strict=False))
    with program.before(before):
        for node in nodes[len(inputs) :]:
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = program.call(node.target, *args, like=node.meta["val"], **kwargs)
            copies[node].meta |= node.meta | {SETTLED: True}
    program.files |= kernel.files
    program.definitions |= kernel.definitions
    return [copies[node] for node in returned_nodes(output)]
