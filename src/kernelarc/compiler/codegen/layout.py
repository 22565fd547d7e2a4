"""Breaks the long lines of generated Python. It changes only white space, brackets, last commas and split strings."""

import io
import textwrap
import tokenize
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kernelarc.problem.gathering import parse

WIDTH = 120
_INDENT = "    "
_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_MOST_LINES = 16  # more items than this share lines, if they are short
_SHORT = 36  # characters


class _Piece(NamedTuple):
    """A token, or a pair of brackets with all that is between them."""

    space: str  # before it
    text: str
    inside: "Sequence[_Piece]" = ()


def wrapped(source: str) -> str:
    """Returns the same program in lines of at most WIDTH columns, but for a name or an f-string that is longer."""
    lines = source.split("\n")
    if max(map(len, lines)) <= WIDTH:
        return source
    for row, tokens, is_statement in _long_lines(source, lines):
        indent = lines[row][: len(lines[row]) - len(lines[row].lstrip())]
        if tokens[0].text.startswith("#"):
            broken = textwrap.wrap(tokens[0].text[1:].strip(), WIDTH - len(indent) - 2, break_on_hyphens=False)
            lines[row] = "\n".join(f"{indent}# {line}" for line in broken)
        elif not tokens[-1].text.startswith("#"):
            pieces = _grouped(tokens)
            lines[row] = "\n".join(
                _broken(_bracketed(pieces, indent) if is_statement else pieces, indent, is_statement)
            )
    return "\n".join(lines)


def _long_lines(source: str, lines: Sequence[str]) -> list[tuple[int, list[_Piece], bool]]:
    """Returns each one's row, its tokens, and whether it begins outside brackets. None is part of a longer string."""
    found: dict[int, tuple[list[_Piece], bool]] = {}
    in_strings: set[int] = set()
    depth = 0
    column = 0
    for (row, start), (last_row, end) in _spans(source):
        text = lines[row][start:end]
        if last_row > row:
            in_strings.update(range(row, last_row + 1))
            continue
        if len(lines[row]) > WIDTH:
            tokens, _ = found.setdefault(row, ([], depth == 0))
            tokens.append(_Piece(lines[row][column:start] if tokens else "", text))
        depth += (text in _BRACKETS) - (text in _BRACKETS.values())
        column = end
    return [(row, *line) for row, line in found.items() if row not in in_strings and not lines[row].endswith("\\")]


def _spans(source: str) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Yields where each token begins and ends, with rows from 0. Since Python 3.12, an f-string comes in parts."""
    open_strings = 0
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        kind = tokenize.tok_name[token.type]
        if not open_strings:
            row, column = token.start
        open_strings += kind.endswith("STRING_START") - kind.endswith("STRING_END")
        if not open_strings and token.string.strip():
            yield (row - 1, column), (token.end[0] - 1, token.end[1])


def _text(pieces: Sequence[_Piece]) -> str:
    return "".join(piece.space + piece.text for piece in pieces).lstrip()


def _grouped(tokens: Sequence[_Piece]) -> list[_Piece]:
    """A bracket whose partner is on another line stays a token."""
    pieces: list[_Piece] = []
    openings: list[int] = []
    for token in tokens:
        if token.text in _BRACKETS.values() and openings:
            opening, *inside = pieces[openings[-1] :]
            pieces[openings.pop() :] = [_Piece(opening.space, _text([opening, *inside, token]), inside)]
        else:
            if token.text in _BRACKETS:
                openings.append(len(pieces))
            pieces.append(token)
    return pieces


def _in_brackets(space: str, pieces: Sequence[_Piece]) -> _Piece:
    return _Piece(space, f"({_text(pieces)})", pieces)


def _bracketed(pieces: list[_Piece], indent: str) -> list[_Piece]:
    """Returns a statement with brackets around its targets and its value, where it could not be broken otherwise."""
    texts = [piece.text for piece in pieces]
    if ";" in texts or ":" in texts or not _BRACKETS.keys().isdisjoint(texts):
        return pieces
    if texts[0] in ("return", "del"):
        head = pieces[:1]
    elif texts.count("=") == 1:
        head = pieces[: texts.index("=") + 1]
    else:
        return pieces
    value = pieces[len(head) :]
    if "," in texts[: len(head)] and len(indent + _text(head)) > WIDTH // 2:
        head = [_in_brackets("", head[:-1]), head[-1]]
    is_call = not any(piece.space for piece in value[1:]) and any(piece.inside for piece in value)
    return [*head, *value] if is_call else [*head, _in_brackets(" ", value)]


def _broken(pieces: Sequence[_Piece], indent: str, is_statement: bool = False) -> list[str]:
    """Returns lines. Only a statement may not be broken between any two pieces."""
    if len(line := indent + _text(pieces)) <= WIDTH:
        return [line]
    at = max(range(len(pieces)), key=lambda at: (_worth_opening(pieces[at]), at))
    longest = pieces[at]
    if not is_statement and len(line) - len(longest.text) * bool(longest.inside) > WIDTH:
        return _filled(_words(pieces), indent)
    if not longest.inside:
        return [line]
    head = [*pieces[:at], _Piece(longest.space, longest.text[0])]
    tail = [_Piece("", longest.text[-1]), *pieces[at + 1 :]]
    body = _listed(longest.inside, indent + _INDENT)
    return [*_broken(head, indent, is_statement), *body, *_broken(tail, indent, is_statement)]


def _worth_opening(piece: _Piece) -> tuple[int, int]:
    """A subscript or a lone argument is opened only where nothing else is."""
    return min(len(piece.inside), 2), len(piece.text)


def _listed(pieces: Sequence[_Piece], indent: str) -> list[str]:
    """Returns the lines for what is between two brackets."""
    if len(line := indent + _text(pieces)) <= WIDTH:
        return [line]
    texts = {piece.text for piece in pieces}
    if "," not in texts or not texts.isdisjoint(("for", "lambda")):  # then a comma may divide no items
        return _broken(pieces, indent)
    items: list[list[_Piece]] = [[]]
    for piece in pieces if pieces[-1].text == "," else [*pieces, _Piece("", ",")]:
        items[-1].append(piece)
        if piece.text == ",":
            items.append([])
    del items[-1]
    if len(items) > _MOST_LINES and all(len(_text(item)) <= _SHORT for item in items):
        return _filled(items, indent)
    return [line for item in items for line in _broken(item, indent)]


def _words(pieces: Sequence[_Piece]) -> list[list[_Piece]]:
    """Returns the groups of pieces that have spaces between them. A long string becomes several."""
    words: list[list[_Piece]] = []
    for piece in pieces:
        for part in _split_string(piece):
            if part.space or not words:
                words.append([])
            words[-1].append(part)
    return words


def _split_string(piece: _Piece) -> list[_Piece]:
    if piece.text[0] not in "'\"" or len(piece.text) <= WIDTH * 2 // 3:
        return [piece]
    statement: Any = parse(piece.text).body[0]
    parts = [""]
    for character in statement.value.value:
        if len(repr(parts[-1])) > WIDTH * 3 // 5:
            parts.append("")
        parts[-1] += character
    return [_Piece(" " if at else piece.space, repr(part)) for at, part in enumerate(parts)]


def _filled(words: Sequence[Sequence[_Piece]], indent: str) -> list[str]:
    """Returns lines with as many of the words as fit on each."""
    lines: list[str] = []
    for word in words:
        if lines and len(lines[-1]) + 1 + len(_text(word)) <= WIDTH:
            lines[-1] += f" {_text(word)}"
        else:
            lines += _broken(word, indent, is_statement=True)
    return lines
