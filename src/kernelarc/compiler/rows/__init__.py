"""Pointwise calls and reductions as passes over rows: lowering, scheduling, and which calls share a pass."""
