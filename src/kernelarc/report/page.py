"""Fills the page. All text is escaped here or set as text by the script, and the page may load nothing."""

import base64
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from kernelarc import __version__
from kernelarc.campaign.summary import (
    AUTHOR_HEADERS,
    OFFERED_HEADERS,
    SITE_HEADERS,
    author_rows,
    current_setup,
    offered_rows,
    site_rows,
    summarize,
)
from kernelarc.campaign.wording import TITLES, duration
from kernelarc.export.writing import write_file
from kernelarc.problem.errors import InputError
from kernelarc.report import chart, rows
from kernelarc.report.history import History
from kernelarc.store.folder import Store
from kernelarc.store.names import EAGER
from kernelarc.store.records import Attempt, Setup

_FOLDER = Path(__file__).parent
_WIDE = (10.5, 4.2)  # inches
_NARROW = (4.3, 3.6)


class Winner(NamedTuple):
    shapes: list[str]
    lineage: list[Attempt]


def write_report(store: Store, path: Path, *, force: bool = False) -> Path:
    path = path if path.suffix.lower() in (".html", ".htm") else path / "report.html"
    write_file(path, render(store), force=force)
    return path


def render(store: Store) -> str:
    summary = summarize(store)
    number = current_setup(store)
    unready = InputError(f"the campaign in {store.folder} has no baselines yet, so there is nothing to report")
    if number is None or not (setup := summary.setup):
        raise unready
    attempts = list(store.attempts(number))
    lines = store.lines(number)
    history = History(setup, attempts, lines, summary.log)
    if EAGER not in history.levels:
        raise unready
    script = (_FOLDER / "page.js").read_text(encoding="utf-8")
    return _template().render(
        version=__version__,
        summary=summary,
        setup=setup,
        problem=store.problem(),
        other_setups=len(store.setups()) - 1,
        history=history,
        charts=[Markup(chart.draw(history, *size)) for size in (_WIDE, _NARROW)],
        colours=chart.colours(history.courses),
        author_tables=[(AUTHOR_HEADERS, author_rows(summary.authors)), (OFFERED_HEADERS, offered_rows(summary.sites))],
        winners=_winners(setup, history),
        lines={(line.agent, line.number): line for line in lines},
        data=_data(store, number, attempts, history, final=summary.final),
        style=Markup((_FOLDER / "page.css").read_text(encoding="utf-8")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["duration"] = duration
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template(
        "page.html", globals={"TITLES": TITLES, "SITE_HEADERS": SITE_HEADERS, "site_rows": site_rows}
    )


def _winners(setup: Setup, history: History) -> list[Winner]:
    found: dict[int, Winner] = {}
    for shape, holder in sorted(history.standings.holders.items()):
        found.setdefault(holder.number, Winner([], history.lineage(holder))).shapes.append(setup.shapes[shape].label)
    return list(found.values())


def _data(store: Store, setup: int, attempts: list[Attempt], history: History, *, final: bool) -> dict[str, Any]:
    shapes = store.setups()[setup].shapes
    sources = rows.Sources(store, attempts, history)
    result = store.result(setup) if final else None
    conclusions = store.conclusions(setup)
    return {
        "shapes": [shape.label for shape in shapes],
        # A running campaign may have more conclusions by now.
        "attempts": [rows.row(*pair, len(shapes)) for pair in zip(attempts, conclusions, strict=False)],
        "sources": sources.by_attempt,
        "result": sources.files(store.candidate(result.candidate)) if result else [],
        "texts": list(sources.texts),
    }
