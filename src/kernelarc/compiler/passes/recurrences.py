"""Puts one launch in the place of an unrolled loop that hands a state on."""

from torch.fx import Node

from kernelarc.compiler.codegen.scan_step import has_formula
from kernelarc.compiler.ir import aten
from kernelarc.compiler.passes.scan_launch import Launch, require_loadable
from kernelarc.compiler.passes.vectorize import add_batches, replace_joins
from kernelarc.compiler.patterns.recurrences import Finder, Key, Recurrence, key_of
from kernelarc.compiler.patterns.recurrent_steps import Step, Unsuited, step_of
from kernelarc.compiler.patterns.turns import Loop, Turns, operands_of, piece_of, spacing_of
from kernelarc.compiler.program import Program

_FEWEST_POINTWISE_TURNS = 32  # Inductor fuses fewer well


def _needed_first(found: Recurrence, finder: Finder) -> list[Node]:
    """Returns what the loop reads from outside."""
    given = [one for turns in (found.calls | found.free).values() for one in operands_of(turns)]
    shared = [turns[0] for turns in (*given, *found.leaving.values()) if not finder.varies(turns)]
    wholes = [piece.whole for turns in found.slices if (piece := piece_of(turns[0]))]
    return [*shared, *wholes, *(turns[0] for turns in found.entering.values())]


def _free_part(found: Recurrence, step: Step) -> Loop:
    """Returns the calls that the step's inputs need, with each value as long as its reader is."""
    loop = Loop([], ())
    slices = {key_of(turns) for turns in found.slices}
    waiting = [one.turns for call in step.calls.values() for one in call.operands] + list(found.leaving.values())
    while waiting:
        turns = waiting.pop()
        if key_of(turns) in slices and (spacing := spacing_of(turns)):
            loop.slices[turns] = spacing
        elif key_of(turns) in found.free and turns not in loop.calls:
            loop.calls.add(turns)
            waiting += operands_of(turns)
    return loop


def _use_kernel(program: Program, finder: Finder, found: Recurrence, calls: dict[Key, Turns]) -> None:
    """Makes those calls in the kernel. Raises Unsuited, and changes nothing, if it cannot."""
    step = step_of(found, calls, has_formula)
    require_loadable(program, step)
    if len(found.results) < _FEWEST_POINTWISE_TURNS and not any(call.summed for call in step.calls.values()):
        raise Unsuited
    outside = _needed_first(found, finder)
    place = max(outside)
    while place.next.op == "placeholder":
        place = place.next
    joins = found.joins if key_of(found.results) in step.axes else []
    inside = {node for turns in calls.values() for node in turns}.union(joins)
    escapes = {key: [at for at, node in enumerate(turns) if node.users.keys() - inside] for key, turns in calls.items()}
    readers = [user for key, turns in calls.items() for at in escapes[key] for user in turns[at].users.keys() - inside]
    if not all(user > place for user in readers):
        raise Unsuited
    last = len(found.results) - 1
    kept = [calls[key] for key, places in escapes.items() if places == [last]]
    outputs = [calls[key] for key, places in escapes.items() if places not in ([], [last])]
    if joins and found.results not in outputs:
        outputs.append(found.results)

    with program.before(place.next):
        batches: dict[Turns, Node] = {}
        add_batches(program, _free_part(found, step), batches)
        longest = {key_of(turns): batches[turns] for turns in sorted(batches, key=len)}
        results = Launch(program, found, step, longest).call(len(found.results), kept, outputs)
        replacements = {turns[-1]: result for turns, result in zip(kept, results, strict=False)}
        for turns, result in zip(outputs, results[len(kept) :], strict=True):
            for at in escapes.get(key_of(turns), ()):
                replacements[turns[at]] = program.call(aten.select.int, result, 0, at)
    for old, new in replacements.items():
        new.meta["device"] = old.meta.get("device")
        old.replace_all_uses_with(new, lambda user: user not in inside)
    if joins:
        replace_joins(program, joins, results[len(kept) + outputs.index(found.results)])


def _fuse_one(program: Program, done: set[Key]) -> bool:
    finder = Finder(program)
    for found in finder.recurrences():
        # What follows from a state, and no kernel can do, is left to `vectorize_loops`.
        for calls in (found.calls, found.cycle()):
            if not calls or not done.isdisjoint(calls):
                continue
            try:
                _use_kernel(program, finder, found, calls)
            except Unsuited:
                continue
            done.update(calls)
            program.prune()
            return True
    return False


def fuse_recurrences(program: Program) -> bool:
    """Says whether there was any."""
    done: set[Key] = set()  # a call that a write keeps alive would be found again
    while _fuse_one(program, done):
        pass
    return bool(done)
