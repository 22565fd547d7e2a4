"""Seconds of imports, hashing and probing that each runner would otherwise repeat for Inductor."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any
from unittest import mock

from kernelarc.problem.cache import private_cache
from kernelarc.problem.candidate import content_hash
from kernelarc.runtime.torch_compat.measuring import build_atomically, inductor_module
from kernelarc.store.locks import locked


def preload_inductor(on_cpu: bool) -> None:
    codecache = inductor_module("codecache")
    build_atomically()  # a search ends by killing its runners, and then measures in new ones
    with contextlib.suppress(Exception):  # with no C++ compiler, the baseline's own failure says so
        torch_key = codecache.torch_key()
        if on_cpu and os.environ.get("TORCH_COMPILE_DISABLE") != "1":
            inductor_module("compile_fx")  # with a GPU in sight, it might touch that
            _pick_vector_instructions(torch_key)


def _pick_vector_instructions(torch_key: bytes) -> None:
    """Inductor starts an interpreter for each set that it tries, on every run. Those that worked are remembered."""
    cpp_builder = inductor_module("cpp_builder")
    cpu_vec_isa = inductor_module("cpu_vec_isa")
    compiler = cpp_builder.get_compiler_version_info(cpp_builder.get_cpp_compiler())
    machine = [torch_key, compiler, re.findall(r"(?m)^(?:flags|Features).*", Path("/proc/cpuinfo").read_text())[:1]]
    try_out = cpu_vec_isa.VecISA.check_build

    def remembered(instructions: Any, code: str) -> bool:
        key = repr([machine, str(instructions), instructions.build_arch_flags(), code])
        if not (mark := folder / content_hash(key, 16)).exists() and try_out(instructions, code):
            mark.touch()
        return mark.exists()

    folder = private_cache("vector-sets")
    # Campaigns that start together share one try.
    with locked(folder / "lock"), mock.patch.object(cpu_vec_isa.VecISA, "check_build", remembered):
        cpu_vec_isa.pick_vec_isa()
