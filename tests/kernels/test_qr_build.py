"""The QR kernels compile within their budgets of code and registers, and their launch settings are valid."""

import re
import struct
from pathlib import Path

import pytest

from kernelarc.kernels.qr import medium, strips, tuning
from kernelarc.kernels.qr.table import TABLE
from kernelarc.runtime.cuda.nvrtc import Kernel


@pytest.mark.parametrize(("name", "cluster"), [("factor", 8), ("form_q", 7)])
def test_the_kernels_compile_and_fit_the_instruction_cache(name, cluster):
    path = Path(strips.__file__).with_name(f"{name}.cu")
    macros = {"SHARED_BYTES": strips._SHARED_BYTES, "PROJECTION_BITS": 22, "UPDATE_BITS": 22, "WHOLE_QUADS": True}
    kernel = Kernel(path, name, CLUSTER=cluster, SLOTS=tuning.MOST_SLOTS, **macros)
    seldom_run = 12 << 10  # the first ticket, further rounds, ragged stores and the compiler's slow paths
    assert 0 < code_bytes(kernel.build("sm_90a").binary) - seldom_run < 128 << 10


def code_bytes(elf):
    (table,) = struct.unpack_from("Q", elf, 0x28)
    size, count = struct.unpack_from("HH", elf, 0x3A)
    sections = [struct.unpack_from("8xQ16xQ", elf, table + index * size) for index in range(count)]
    return sum(length for flags, length in sections if flags & 4)


def test_a_matrix_in_one_block_stays_in_its_registers():
    kernel, _ = medium._built.__wrapped__(4, 4)
    assert int(re.search(r"(\d+) bytes stack frame", kernel.resources)[1]) < 32


def test_every_height_has_a_team_that_holds_it():
    for rows in range(1, tuning.MOST_ROWS + 1, 7):
        for spread in tuning.KNOBS["spread"]:
            cluster, slots = tuning.team_for(rows, spread)
            assert slots <= tuning.MOST_SLOTS and 2 * cluster * slots * tuning.WIDTH >= rows


def test_the_table_holds_only_what_is_searched_and_safe():
    for (batch, size), knobs in TABLE.items():
        assert all(value in tuning.KNOBS[name] and name not in tuning.LOSSY for name, value in knobs.items())
        assert tuning.knobs_for((batch, size - 1, size), precision="fast") == tuning.Knobs(**knobs, precision="fast")
        assert tuning.knobs_for((batch + 1, size, size)) == tuning.knobs_for((1, size, 2)) == tuning.Knobs()
