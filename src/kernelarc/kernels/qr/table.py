"""Each shape's winning knobs in a campaign on an NVIDIA H100 80GB HBM3. Written by benchmarks/qr_table.py."""

from typing import Any

# By batch and size. A knob that is not named has its default.
TABLE: dict[tuple[int, int], dict[str, Any]] = {
    (20, 32): {},
    (40, 176): {},
    (40, 352): {"mapping": "strips"},
    (640, 512): {},
    (60, 1024): {},
    (8, 2048): {},
    (2, 4096): {},
}
