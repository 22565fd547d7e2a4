"""Each shape's winning knobs in a campaign on `qr`. Written by benchmarks/qr_table.py."""

from typing import Any

TABLE: dict[tuple[int, int], dict[str, Any]] = {}  # by batch and size
