"""Long text in pages, for MCP clients that cut a tool's output short."""

PAGE_BYTES = 24_000  # under Codex's 10,000 tokens, even for dense code


def paged(text: str) -> list[str]:
    """Pages that add up to the text. Each ends with a whole line, unless that would leave it half empty."""
    pages = []
    rest = text.encode()
    while len(rest) > PAGE_BYTES:
        end = rest.rfind(b"\n", PAGE_BYTES // 2, PAGE_BYTES) + 1 or PAGE_BYTES
        pages.append(rest[:end].decode(errors="ignore"))  # a character that is cut goes to the next page
        rest = rest[len(pages[-1].encode()) :]
    return [*pages, rest.decode()]
