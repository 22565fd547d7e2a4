"""Imports a folder's module so that it finds its own helpers, whatever other folders have named theirs."""

import contextlib
import importlib
import sys
from pathlib import Path
from types import ModuleType


def import_apart(folder: Path, module: str) -> ModuleType:
    own = {path.relative_to(folder).parts[0].removesuffix(".py") for path in folder.rglob("*.py")}
    others = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in own}
    sys.path.insert(0, str(folder))
    with contextlib.ExitStack() as afterwards:  # in reverse order
        afterwards.callback(sys.modules.update, others)
        afterwards.callback(sys.path.append, str(folder))  # for what it imports later
        afterwards.callback(sys.path.remove, str(folder))
        return importlib.import_module(module)
