"""The manual's table of the guard's constants says what the code does."""

import pkgutil
import re
from fractions import Fraction
from pathlib import Path

import pytest

MANUAL = Path(__file__).parents[2] / "docs" / "guard.md"


def test_each_value_in_the_manual_is_the_code_s():
    table = MANUAL.read_text().partition("## Constants")[2].partition("\n## ")[0]
    rows = re.findall(r"(?m)^\| .+ \| (\S+) \| `(\S+)` \|$", table)
    assert len(rows) == table.count("` |\n") > 40
    for value, name in rows:
        written = Fraction(value.removesuffix("%")) / (100 if value.endswith("%") else 1)
        assert pkgutil.resolve_name(f"kernelarc.guard.{name}") == pytest.approx(float(written)), name
