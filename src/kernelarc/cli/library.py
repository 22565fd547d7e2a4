"""`kernelarc library`: the authors' kernels that outlive their campaigns."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelarc.cli.options import JsonOption, LibraryOption, print_json
from kernelarc.problem.errors import InputError

if TYPE_CHECKING:
    from kernelarc.store.library import Entry

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Keep authors' kernels for later campaigns.")


def _libraries(given: list[Path] | None) -> list[Path]:
    from kernelarc.store.library import VARIABLE, named_libraries

    if not (libraries := named_libraries(given or ())):
        raise InputError(f"no library is named: give --library DIR, or set {VARIABLE}")
    return libraries


def _folders(libraries: list[Path], names: list[str]) -> list[Path]:
    """Returns the folder of each name, or else those of all entries."""
    from kernelarc.store.library import entry_folders

    found = {folder.name: folder for library in reversed(libraries) for folder in entry_folders(library)}
    if missing := [name for name in names if name not in found]:
        raise InputError(f"there is no entry {missing[0]!r:.100} in {' or '.join(map(str, libraries))}")
    return [found[name] for name in dict.fromkeys(names or sorted(found))]


def _as_json(entry: "Entry") -> dict[str, Any]:
    return {"name": entry.name, "gain": entry.card.gain} | entry.card.model_dump(mode="json", exclude={"structure"})


def _add(entries: list["Entry"], library: Path) -> None:
    from kernelarc.store.library import add_entry

    for entry in entries:
        print(f"{'Wrote' if add_entry(library, entry) else 'Added evidence to'} {library / entry.name}")


@app.command("list")
def list_entries(library: LibraryOption = None, as_json: JsonOption = False) -> None:
    """List the entries, with their gains over the built-in plans."""
    from kernelarc.report import tables
    from kernelarc.store.library import read_libraries

    libraries = _libraries(library)
    entries = read_libraries(libraries)
    if as_json:
        return print_json({"entries": list(map(_as_json, entries))})
    if not entries:
        return print(f"There is no entry in {' or '.join(map(str, libraries))}.")
    rows = [
        [
            name,
            card.author,
            f"{card.gain:.2f}x",
            ", ".join(sorted({one.device for one in card.evidence})),
            card.idea[:80],
        ]
        for name, card, *_ in entries
    ]
    tables.make_console().print(tables.table(["entry", "author", "gain", "measured on", "idea"], rows, (0, 1, 3, 4)))


@app.command()
def show(name: str, library: LibraryOption = None, as_json: JsonOption = False) -> None:
    """Show an entry's graph, source, evidence and conclusions."""
    from kernelarc.campaign.wording import duration
    from kernelarc.report import tables
    from kernelarc.store.library import read_entry

    [folder] = _folders(_libraries(library), [name])
    entry = read_entry(folder)
    if as_json:
        return print_json(_as_json(entry) | {"reference": entry.reference, "source": entry.kernel.files})
    console = tables.make_console()
    card = entry.card
    tables.say(console, f"{name}, by {card.author}: {card.idea}\n")
    rows = [
        [one.device, one.inputs, str(one.knobs or "-"), duration(one.built_in_seconds), duration(one.seconds)]
        for one in card.evidence
    ]
    console.print(tables.table(["device", "inputs", "knobs", "built-in", "kernel"], rows, left=(0, 1, 2)), "")
    for one in card.conclusions:
        tables.say(console, f"{one.kind} on {one.device}: {one.label}; {one.reflection}")
    for title, text in [("The graph", entry.reference), *entry.kernel.files.items()]:
        print(tables.plain(f"\n# --- {title}\n{text}", keep_tabs=True), end="")


@app.command()
def remove(names: Annotated[list[str], typer.Argument(metavar="NAME...")], library: LibraryOption = None) -> None:
    """Delete entries, with their source."""
    from kernelarc.store.library import remove_entry

    for folder in _folders(_libraries(library), names):
        remove_entry(folder)
        print(f"Removed {folder}")


@app.command()
def export(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder, which is then a library too.")],
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="All by default.")] = None,
    library: LibraryOption = None,
) -> None:
    """Copy entries to another folder, such as one in your repository."""
    from kernelarc.store.library import read_entry

    _add(list(map(read_entry, _folders(_libraries(library), names or []))), output)


@app.command("import")
def import_entries(
    source: Annotated[Path, typer.Argument(help="An entry, a folder of entries, or a campaign.")],
    library: LibraryOption = None,
) -> None:
    """Copy entries into the first library. They are code, so read them first."""
    from kernelarc.store.folder import is_campaign, read_campaign
    from kernelarc.store.library import is_entry, read_entry, read_libraries

    target = _libraries(library)[0]
    if is_campaign(source):
        from kernelarc.campaign.entries import entries_of

        with read_campaign(source) as store:
            entries = entries_of(store)
    else:
        entries = [read_entry(source.resolve())] if is_entry(source) else read_libraries([source])
    if not entries:
        raise InputError(f"{source} holds no entry, and no campaign in which an author's kernel leads")
    _add(entries, target)
