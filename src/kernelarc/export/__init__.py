"""A campaign's result as files that run without KernelArc."""
