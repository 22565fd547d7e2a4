"""The cheap gate: syntax and entry point, before any process starts."""

import re
import symtable

from kernelarc.problem.candidate import Candidate
from kernelarc.store.records import Failure


def inspect_source(candidate: Candidate) -> Failure | None:
    # Not `ast.parse`, which on Python 3.11 fails when two threads call it at once.
    tables = {}
    for name, text in candidate.files.items():
        try:
            tables[name] = symtable.symtable(text if name.endswith(".py") else "", name, "exec")
        except SyntaxError as error:
            return Failure(status="COMPILE_ERROR", reason=f"{name}, line {error.lineno or 1}: {error.msg}")
        except (ValueError, RecursionError, MemoryError) as error:
            return Failure(status="COMPILE_ERROR", reason=f"{name} cannot be parsed ({type(error).__name__})")
    imports_all = re.search(r"\bimport\s*\*", candidate.files[candidate.entry])
    if not imports_all and candidate.function not in tables[candidate.entry].get_identifiers():
        return Failure(status="COMPILE_ERROR", reason=f"{candidate.entry} defines no `{candidate.function}`")
    return None
