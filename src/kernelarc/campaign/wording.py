"""Times and baselines as people read them, in the terminal and in the report."""

TITLES = {"eager": "eager", "torch_compile": "torch.compile", "cublaslt_heuristic": "cuBLASLt 1st", "start": "start"}


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{1 if seconds * scale >= 10 else 2}f} {unit}"


def size(count: int) -> str:
    units = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"))
    return next((f"{count / unit:.1f} {name}" for unit, name in units if count >= unit), f"{count} bytes")
