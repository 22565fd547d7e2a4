"""Our reading of CUPTI's records, against the installed release's own headers."""

import ctypes
import importlib.util
import re
import subprocess
from pathlib import Path

import pytest
import torch

from kernelarc.guard.runner import clocks, cupti

LAYOUTS = {"Kernel": cupti.KernelRecord, "Memset": cupti.MemoryRecord, "Memcpy": cupti.MemoryRecord}


def test_records_are_laid_out_as_the_headers_say(tmp_path):
    wheels = importlib.util.find_spec("nvidia").submodule_search_locations
    folders = [folder for place in wheels for folder in Path(place).glob("*/include")]
    header = next(folder / "cupti_activity.h" for folder in folders if (folder / "cupti_activity.h").is_file())
    text = header.read_text()
    claims = [
        f"CUPTI_ACTIVITY_KIND_{name} == {getattr(cupti, name)}" for name in ("MEMCPY", "MEMSET", "CONCURRENT_KERNEL")
    ]
    for kind, layout in LAYOUTS.items():
        struct = re.findall(rf"(?m)^\}} (CUpti_Activity{kind}\d+);", text)[-1]
        for name in (name for name, _ in layout._fields_ if not name.startswith("_")):
            field = getattr(layout, name)
            claims += [f"offsetof({struct}, {name}) == {field.offset}", f"sizeof({struct}::{name}) == {field.size}"]
    lines = ["#include <cstddef>", "#include <cupti_activity.h>", *(f"static_assert({claim});" for claim in claims)]
    (tmp_path / "layout.cpp").write_text("\n".join(lines))
    (tmp_path / "builtin_types.h").touch()  # the real one needs a whole toolkit, and the records need none of it
    command = ["g++", "-std=c++17", "-fsyntax-only", *(f"-I{folder}" for folder in [tmp_path, *folders])]
    done = subprocess.run([*command, tmp_path / "layout.cpp"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_record_of_a_buffer_is_delivered(monkeypatch):
    written = [
        cupti.MemoryRecord(kind=cupti.MEMSET, bytes=1021, start=5, end=7, streamId=3),
        cupti.MemoryRecord(kind=99),
        cupti.KernelRecord(kind=cupti.CONCURRENT_KERNEL, start=8, end=9, streamId=3, name=b"scan", gridX=4),
    ]

    class Library:
        def cuptiActivityRegisterCallbacks(self, request, complete):
            self.request = request
            self.complete = complete

        def cuptiActivityFlushAll(self, flag):
            address = ctypes.c_void_p()
            size = ctypes.c_size_t()
            self.request(ctypes.byref(address), ctypes.byref(size), ctypes.byref(ctypes.c_size_t()))
            assert address.value % 8 == 0
            for place, record in enumerate(written):
                ctypes.memmove(address.value + 256 * place, ctypes.byref(record), ctypes.sizeof(record))
            self.complete(None, 0, address, size, 256 * len(written))

        def cuptiActivityGetNextRecord(self, buffer, filled, record):
            start = ctypes.addressof(buffer)
            record = record._obj
            record.value = record.value + 256 if record.value else start
            return record.value >= start + filled.value

    library = Library()
    seen = []
    monkeypatch.setattr(cupti, "library", lambda: library)
    cupti.deliver_to(lambda record: seen.append((record.kind, record.start, record.end, getattr(record, "name", None))))
    cupti.flush()
    assert seen == [(cupti.MEMSET, 5, 7, None), (cupti.CONCURRENT_KERNEL, 8, 9, b"scan")]


@pytest.mark.gpu
def test_a_launch_is_timed_and_described():
    assert clocks.has_cupti()
    clock = clocks.make_clock(clocks.CUPTI, on_gpu=True)
    x = torch.zeros(1 << 20, device="cuda")
    x.neg_()
    [[activity]] = clocks.marked_calls(clock.profile(x.neg_))
    assert "elementwise" in activity.launch.name and activity.launch.blocks > 1 and activity.launch.threads % 32 == 0
    assert 1_000 < activity.end - activity.start < 1_000_000
