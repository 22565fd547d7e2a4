"""An MCP brief comes in pages that a client does not cut."""

import asyncio
import random

import pytest

from kernelarc.cli.pages import PAGE_BYTES, paged


def test_pages_fit_and_add_up_to_the_text():
    rng = random.Random(0)
    for _ in range(20):
        text = "".join(rng.choice("aé語\n") * rng.choice([1, 80, 30_000]) for _ in range(rng.randrange(12)))
        pages = paged(text)
        assert "".join(pages) == text
        assert all(len(page.encode()) <= PAGE_BYTES for page in pages)


def test_later_pages_are_of_the_same_brief(tmp_path, monkeypatch):
    mcp = pytest.importorskip("mcp")
    from kernelarc.cli import mcp_server

    briefs = iter(["first\n" * 6000, "second\n"])

    async def command(*_):
        return next(briefs)

    async def read(pages):
        async with mcp.Client(mcp_server.make_server(tmp_path)) as client:
            return [(await client.call_tool("brief", {"agent": "a", "page": page})).content[0].text for page in pages]

    monkeypatch.setattr(mcp_server, "_command", command)
    one, two, three, again = asyncio.run(read([1, 2, 3, 1]))
    assert "page=2" in one
    assert (one + two).count("first\n") == 6000
    assert "pages 1 to 2" in three
    assert again == "second\n"
