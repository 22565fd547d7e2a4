"""Text and JSON as people save them, with errors that name the file, line and field."""

import codecs
import json
import re
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from kernelarc.problem.errors import InputError

MAX_FILE_BYTES = 16 << 20
Schema = TypeVar("Schema", bound=BaseModel)
_SPACE = re.compile(r"\s*")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MB")
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return raw.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start})") from error


class _RepeatedKey(Exception):
    pass


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise _RepeatedKey(repr(key))
        found[key] = value
    return found


def read_json_values(path: Path) -> list[tuple[str, Any]]:
    """Each value in a file of JSON, JSON Lines or one JSON array, with its place for messages."""
    text = read_text(path)
    values = []
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    position = 0
    line = 1
    counted = 0
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line = line + text.count("\n", counted, position)
        counted = position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
        except _RepeatedKey as error:
            raise InputError(f"{path}, from line {line}: the key {error} is given twice, with two values") from error
        except (RecursionError, ValueError) as error:
            raise InputError(f"{path}, line {line}: nested too deeply, or a number is too long") from error
        if isinstance(value, list):
            values += [(f"{path}, item {index}", item) for index, item in enumerate(value)]
        else:
            values.append((f"{path}, line {line}", value))
    return values


def validate(schema: type[Schema], value: Any, place: str, notes: list[str] | None = None) -> Schema:
    """`notes` gets a sentence for each key that is ignored."""
    try:
        return schema.model_validate(value, context=notes)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ")
        if field:
            cause = f"field {field}: {cause}"
        elif not isinstance(value, dict):
            cause = "expected a JSON object"
        raise InputError(f"{place}: {cause}") from error


def read_json(schema: type[Schema], path: Path, notes: list[str] | None = None) -> Schema:
    values = read_json_values(path)
    if len(values) != 1:
        raise InputError(f"{path} should hold one JSON object, and holds {len(values)}")
    return validate(schema, values[0][1], str(path), notes)
