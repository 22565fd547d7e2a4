"""Keys that a format does not have. Dropped in silence, a misspelt one would change a verdict."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ValidationInfo, model_validator

_ALIKE = 0.75
_SHORTEST_PART = 3


def likely_meant(key: str, known: Iterable[str]) -> str | None:
    """The known name that `key` misspells or shortens, if there is one."""
    by_letters = {_letters(name): name for name in known}
    letters = _letters(key)
    found = difflib.get_close_matches(letters, by_letters, 1, _ALIKE)
    if not found and len(letters) >= _SHORTEST_PART:
        found = [name for name in by_letters if name.startswith(letters) or name.endswith(letters)]
    return by_letters[found[0]] if found else None


def _letters(key: str) -> str:
    return re.sub(r"[\W_]", "", key.lower())


class Written(BaseModel):
    """An object in a user's file. It refuses a key that is misspelt or misplaced, and notes any other unknown one."""

    is_closed: ClassVar[bool] = False  # refuses every unknown key
    unused: ClassVar[tuple[str, ...]] = ()  # keys of the format that mean nothing here
    misplaced: ClassVar[Mapping[str, str]] = {}  # for a pattern of keys, where those belong

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, written: Any, info: ValidationInfo) -> Any:
        if not isinstance(written, dict):
            return written
        absent = [name for name in cls.model_fields if name not in written]
        for key in map(str, written):
            if key in cls.model_fields or key in ("description", "comment", *cls.unused):
                continue
            if meant := likely_meant(key, absent):
                missing = f"field {meant} is missing: " if cls.model_fields[meant].is_required() else ""
                raise ValueError(f"{missing}unknown key {key!r}; did you mean {meant!r}?")
            if key.startswith(("_", "$")):  # the usual ways to write a comment in JSON
                continue
            for pattern, place in cls.misplaced.items():
                if re.search(pattern, key, re.IGNORECASE):
                    raise ValueError(f"{key!r} has no effect here: {place}")
            if cls.is_closed:
                raise ValueError(f"unknown key {key!r}; the keys are {', '.join(cls.model_fields)}")
            if info.context is not None:
                info.context.append(f"the key {key!r} is not part of the format, and is ignored")
        return written
