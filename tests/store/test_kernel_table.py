import random
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelarc.store.kernel_table import FILE, FOLDER, KernelTable

TIMES = {"{}": 2e-5, '{"addmm":{}}': 1e-5}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELARC_CACHE", str(tmp_path))
    return tmp_path / FOLDER / FILE


def test_times_are_kept_by_site_and_context(path):
    KernelTable("one card").add("site", TIMES)
    assert KernelTable("one card").times(["site", "other"]) == {"site": TIMES}
    assert KernelTable("another card").times(["site"]) == {}


def test_several_writers_lose_nothing(path):
    sites = [f"site {number}" for number in range(40)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda site: KernelTable("card").add(site, TIMES), sites))
    assert KernelTable("card").times(sites) == dict.fromkeys(sites, TIMES)


def test_a_writer_that_is_killed_leaves_what_was_there(path):
    KernelTable("card").add("site", TIMES)
    script = f"""
import os, signal, sqlite3
table = sqlite3.connect({str(path)!r})
table.execute("PRAGMA cache_size = 1")
table.execute("DELETE FROM times")
table.executemany("INSERT INTO times VALUES (?, '', '', 0, '')", [(str(row) * 99,) for row in range(999)])
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert path.with_name(f"{FILE}-journal").exists()
    assert KernelTable("card").times(["site"]) == {"site": TIMES}


@pytest.mark.parametrize("seed", range(30))
def test_a_damaged_table_gives_no_wrong_time_and_works_again(seed, path):
    table = KernelTable("card")
    sites = [f"site {number}" for number in range(20)]
    for site in sites:
        table.add(site, TIMES)
    rng = random.Random(seed)
    data = bytearray(path.read_bytes())
    for place in rng.sample([place for place, byte in enumerate(data) if byte], rng.choice([1, 10, 300])):
        data[place] = rng.randrange(256)
    path.write_bytes(data[: rng.randrange(len(data))] if seed % 3 == 0 else data)
    assert all(times.items() <= TIMES.items() for times in table.times(sites).values())
    table.add("new", TIMES)
    assert table.times(["new"]) == {"new": TIMES}


def test_a_table_of_another_shape_is_rebuilt(path):
    path.parent.mkdir()
    sqlite3.connect(path).executescript("CREATE TABLE times (other)").connection.close()
    KernelTable("card").add("site", TIMES)
    assert KernelTable("card").times(["site"]) == {"site": TIMES}


def test_a_cache_that_cannot_be_written_costs_nothing_else(path):
    path.parent.write_text("a file, where the folder should be")
    KernelTable("card").add("site", TIMES)
    assert KernelTable("card").times(["site"]) == {}
