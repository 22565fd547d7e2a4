import ast
from pathlib import Path

import pytest

import kernelarc

SOURCE = Path(kernelarc.__file__).parent
# These are pasted as text into candidates and references, where they can import nothing of ours.
STANDING_ALONE = {
    "runtime/cuda/nvrtc.py": {"torch._C", "torch._C._cuda_getCurrentRawStream"},
    "problem/scaled_mm.py": {"torch._scaled_mm"},
}


def private_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    imported = {}
    names = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
            imported |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            names.add(f"{imported.get(first, first)}.{rest}")
    return {name for name in names | set(imported.values()) if is_private(name)}


def is_private(name):
    parts = name.split(".")
    if parts[0] != "torch" or name.startswith("torch.ops."):  # operators are what graphs are made of
        return False
    return any(part.startswith("_") and not part.endswith("__") for part in parts)


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree as pytree",
        "from torch._C import TensorBase",
        "import torch\ntorch.cuda._sleep(1)",
        "from torch.autograd import forward_ad as ad\nad._current_level",
    ],
)
def test_a_private_name_is_found_however_it_is_reached(source):
    assert private_names(source)


def test_only_torch_compat_has_private_names():
    found = {}
    for path in SOURCE.rglob("*.py"):
        if path.parent.name != "torch_compat" and (names := private_names(path.read_text())):
            found[str(path.relative_to(SOURCE))] = names
    assert found == STANDING_ALONE
