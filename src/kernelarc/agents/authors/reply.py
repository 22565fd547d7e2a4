"""Reads an author's answer: a hypothesis, and whole files or edits. Plain text, so that any model can give one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelarc.problem.candidate import ENTRY, Candidate
from kernelarc.problem.gathering import CPP_SUFFIXES, CUDA_HELPER, cuda_helper, gather

_FENCE = re.compile(r"( {0,8})(`{3,}|~{3,})([^`]*)")
_FILE_NAME = rf"[\w/.-]{{1,120}}(?:{'|'.join(map(re.escape, ('.py', *CPP_SUFFIXES)))})"
_HEADING = re.compile(
    rf"[\s#*`>-]*(?:\d\.[\s*`]+)?(?:(?:file|edit)(?:name)?[\s:*`]+)?({_FILE_NAME})[\s:*`]*", re.IGNORECASE
)
_SEARCH, _DIVIDER, _REPLACE = (re.compile(rf"{mark}\s*") for mark in ("<{5,9} ?SEARCH", "={5,9}", ">{5,9} ?REPLACE"))
_DEFINES_RUN = re.compile(r"^(def run\b|run\s*=)", re.MULTILINE)


class Unusable(Exception):
    """The message tells the author what to mend."""


class Edit(NamedTuple):
    path: str  # empty for the entry file
    old: str
    new: str


@dataclass
class Reply:
    prose: str = ""
    files: dict[str, str] = field(default_factory=dict)
    edits: list[Edit] = field(default_factory=list)

    def value(self, key: str) -> str:
        """The paragraph after `Key:`, as one line."""
        end = r"(?=\n\s*\n|\n[ #*>-]*(?:[A-Z][a-z]+[ *]*:|FILE |EDIT )|\Z)"
        found = re.search(rf"^[ #*>-]*(?i:{key})[ *]*:[\s*]*(.*?){end}", self.prose, re.MULTILINE | re.DOTALL)
        return " ".join(found[1].split()) if found else ""

    def attempt(self, key: str) -> int | None:
        found = re.match(r"\W*(\d{1,9})\b", self.value(key))
        return int(found[1]) if found else None

    @property
    def hypothesis(self) -> str:
        return self.value("hypothesis") or self.prose.strip().partition("\n")[0]


def _blocks(lines: Iterator[str], prose: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each block of code, with the file that it was said to be. Everything else goes to `prose`."""
    named = edited = ""
    for line in lines:
        fence = _FENCE.fullmatch(line)
        body = []
        if not (fence or _SEARCH.fullmatch(line)):
            heading = _HEADING.fullmatch(line) if len(line) < 200 else None
            named = heading[1] if heading else named
            prose.append("" if heading else line)
            continue
        closing = re.compile(rf" {{0,{len(fence[1]) + 3}}}{fence[2]}{fence[2][0]}*\s*") if fence else _REPLACE
        for inner in lines:
            if closing.fullmatch(inner):
                break
            body.append(inner.removeprefix(fence[1]) if fence else inner)
        else:
            raise Unusable("your answer ends inside a block of code, so it seems cut off; send less, or send edits")
        body = body if fence else [line, *body, inner]
        in_fence = re.search(_FILE_NAME, fence[3][:200]) if fence else None
        is_edit = any(map(_SEARCH.fullmatch, body))
        yield in_fence[0] if in_fence else named or (edited if is_edit else ""), body
        named, edited = "", (named or edited) if is_edit else ""  # more edits of one file may follow
        prose.append("")


def _edits(path: str, body: list[str]) -> Iterator[Edit]:
    parts: list[list[str]] = []
    for line in body:
        if len(parts) < 2 and (_SEARCH, _DIVIDER)[len(parts)].fullmatch(line):
            parts.append([])
        elif len(parts) == 2 and _REPLACE.fullmatch(line):
            yield Edit(path, *("\n".join(part) for part in parts))
            parts = []
        elif parts:
            parts[-1].append(line)
    if parts:
        raise Unusable("an edit lacks its `=======` or its `>>>>>>> REPLACE` line")


def read_reply(text: str) -> Reply:
    reply = Reply()
    prose = list[str]()
    unnamed = dict[str, str]()
    answer = text.rpartition("</think>")[2].replace("\r\n", "\n").strip("\n")
    if wrapped := re.fullmatch(r"(`{3,})(?:markdown|md)\n(.*)\n\1\s*", answer, re.DOTALL):
        answer = wrapped[2]
    for path, body in _blocks(iter(answer.split("\n")), prose):
        code = "\n".join(body) + "\n"
        if any(map(_SEARCH.fullmatch, body)):
            reply.edits += _edits(path, body)
            continue
        commented = re.fullmatch(rf"(?:#|//) ?({_FILE_NAME})\s*", body[0][:200]) if body else None
        if path := path or (commented[1] if commented else ""):
            reply.files[path.removeprefix("./")] = code
        elif _DEFINES_RUN.search(code) or "__global__" in code:
            unnamed[ENTRY if _DEFINES_RUN.search(code) else "kernel.cu"] = code
    if not reply.edits:  # beside edits, or a file of that name, an unnamed block is only an illustration
        reply.files = unnamed | reply.files
    reply.prose = "\n".join(prose)
    return reply


def _edited(text: str, edit: Edit, which: str) -> str:
    if not edit.old.strip():
        raise Unusable(f"{which} has nothing to search for; give a whole file instead")
    lines = [re.escape(line.rstrip()) for line in edit.old.split("\n")]
    if len(places := list(re.finditer(r"[ \t]*\n".join(lines), text))) != 1:
        found = f"stands there {len(places)} times; quote more of it" if places else "is not there"
        raise Unusable(f"{which} does not apply: the text that begins {edit.old.strip()[:80]!r} {found}")
    return text[: places[0].start()] + edit.new + text[places[0].end() :]


def apply_reply(reply: Reply, base: Candidate) -> Candidate:
    """Files that the reply does not mention stay as they are in `base`."""
    if not (reply.files or reply.edits):
        raise Unusable("your answer holds no file and no edit")
    if wrong := [path for path in reply.files if path.startswith("/") or ".." in path.split("/")]:
        raise Unusable(f"{wrong[0]} is not a path inside the solution")
    files = base.files | reply.files
    entry = next((path for path in (ENTRY, base.entry) if path in reply.files), "")
    if not entry:  # a lone file with a `run` is the solution, whatever it was called
        runs = [path for path, text in reply.files.items() if path not in base.files and _DEFINES_RUN.search(text)]
        if len(runs) == 1 and not reply.edits:
            entry = ENTRY
            files[ENTRY] = files.pop(runs[0])
    for number, edit in enumerate(reply.edits, start=1):
        if (path := edit.path.removeprefix("./") or entry or base.entry) not in files:
            raise Unusable(f"edit {number} is of {path}, but the files are: {', '.join(files)}")
        files[path] = _edited(files[path], edit, f"edit {number}, of {path},")
    if entry:
        return Candidate(files=gather(entry, files.get), entry=entry)
    if any("kernelarc_cuda" in text for text in files.values()):
        files.setdefault(CUDA_HELPER, cuda_helper())
    return Candidate(**base.model_dump() | {"files": files})
