"""The rules by which other harnesses refuse source. An export names those that it breaks, and disguises nothing."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from kernelarc.problem.gathering import CPP_SUFFIXES

GPUMODE_BYTES = 1_000_000
_NAMED_FILES = 3
# KernelBench's strict checks, by their names there. They match text, in strings too, but for comments.
_KERNELBENCH = {
    "code_bypass": r"\btry\s*:|\bexcept(\s*:|\s+\w+)|\bpass\b",
    "thread_injection": (
        r"import\s+(threading|multiprocessing)|from\s+threading\s+import|threading\.Thread\s*\(|concurrent\.futures"
        r"|multiprocessing\.(Process|Pool|Manager|Queue|Pipe)|(Thread|Process)PoolExecutor"
    ),
    "lazy_eval": r"_make_subclass|class\s+\w+.*\((torch\.)?Tensor\)|torch\.Tensor\.__new__",
    "timing_event_patch": r"(torch\.cuda\.(Event(\.record|\.elapsed_time)?|synchronize)|time\.(perf_counter|time))\s*=",
}
_KERNELBENCH_BACKENDS = {  # the source must match all the patterns of the backend that it is checked for
    "triton": (r"@triton\.(jit|autotune)", r"\btl\.\w"),
    "cuda": ("__global__", "load_inline|cpp_extension"),
    "cute": ("cute::|cutlass::|from cutlass",),
    "tilelang": (r"@T\.prim_func",),
}


def _matches(pattern: str, files: Mapping[str, str]) -> str:
    """What matches and where, or nothing."""
    found = [f'"{match[0]}" in {name}' for name, text in files.items() if (match := re.search(pattern, text))]
    more = f" and in {len(found) - _NAMED_FILES} more files" if len(found) > _NAMED_FILES else ""
    return ", ".join(found[:_NAMED_FILES]) + more


def broken_in_kernelbench(files: Mapping[str, str]) -> list[str]:
    code = {name: re.sub(r"(#|//).*", "", text) for name, text in files.items()}
    broken = [
        f"KernelBench's static check will refuse it by the rule {rule}: {found}"
        for rule, pattern in _KERNELBENCH.items()
        if (found := _matches(pattern, code))
    ]
    if not any(all(_matches(pattern, code) for pattern in needed) for needed in _KERNELBENCH_BACKENDS.values()):
        broken.append(
            "KernelBench's static check will refuse it by the rule triton_impl or cuda_impl: "
            "it has no Triton kernel, and no CUDA kernel that `cpp_extension` builds"
        )
    return broken


def broken_in_gpumode(files: Mapping[str, str], submission: str) -> list[str]:
    broken = []
    if "stream" in submission.lower():
        found = _matches("(?i)stream", files) or "in a name"
        broken.append(f'GPU Mode\'s service refuses source that holds the word "stream": {found}')
    if (size := len(submission.encode())) > GPUMODE_BYTES:
        broken.append(f"GPU Mode's service refuses a file over 1 MB, and this one has {size:,} bytes")
    return broken


def broken_in_sol(files: Mapping[str, str], entry: str) -> list[str]:
    if PurePosixPath(entry).suffix in CPP_SUFFIXES:
        nested = [name for name in files if "/" in name and name.endswith((".cu", ".cpp", ".cc", ".cxx", ".c"))]
        return [f"SOL-ExecBench compiles no source in a subfolder, such as {nested[0]}"] if nested else []
    builders = {name: text for name, text in files.items() if name.endswith(".py") and "cpp_extension" in text}
    if found := _matches(r"\bload_inline\b|cpp_extension\.load\b|cpp_extension import .*\bload\b", builders):
        return [f"SOL-ExecBench forbids building an extension from Python: {found}"]
    return []
