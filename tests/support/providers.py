"""A loopback server that speaks the providers' protocols, with scripted replies."""

import contextlib
import http.server
import json
import threading
import time
from typing import NamedTuple

PROMPT_TOKENS = 1000
REPLY_TOKENS = 100
SLOW_SECONDS = 0.05


class Cut(str):
    """A reply that ran into its limit of tokens."""


class Refusal(str):
    """The reason for not answering."""


class Slow(str):
    """A reply whose events are `SLOW_SECONDS` apart."""


class Broken(str):
    """A reply whose stream ends before its last events."""


class Cached(str):
    """A reply whose whole prompt was written to the provider's cache."""


class Raw(NamedTuple):
    status: int
    body: str


RATE_LIMITED = Raw(429, json.dumps({"error": {"type": "rate_limit_error", "message": "slow down"}}))


def completion(path, text):
    is_cut = isinstance(text, Cut)
    used = {"input_tokens": PROMPT_TOKENS, "output_tokens": REPLY_TOKENS}
    common = {"id": "1", "model": "scripted"}
    if "/messages" in path:
        content = [{"type": "text", "text": text}]
        reason = "max_tokens" if is_cut else "end_turn"
        return common | {
            "type": "message",
            "role": "assistant",
            "content": content,
            "stop_reason": reason,
            "usage": used,
        }
    if "/responses" in path:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        message = {"id": "2", "type": "message", "role": "assistant", "status": "completed", "content": content}
        ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}} if is_cut else {}
        details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
        fields = {"object": "response", "created_at": 1, "status": "completed", "output": [message]}
        return common | fields | {"usage": used | details | {"total_tokens": sum(used.values())}} | ending
    message = {"role": "assistant", "content": text}
    choice = {"index": 0, "message": message, "finish_reason": "length" if is_cut else "stop"}
    used = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": REPLY_TOKENS, "total_tokens": sum(used.values())}
    return common | {"object": "chat.completion", "created": 1, "choices": [choice], "usage": used}


def _anthropic_events(whole, text):
    used = {"input_tokens": 0, "cache_creation_input_tokens": PROMPT_TOKENS} if isinstance(text, Cached) else {}
    begun = whole | {"content": [], "stop_reason": None, "usage": whole["usage"] | used | {"output_tokens": 1}}
    ending = {"stop_reason": whole["stop_reason"]}
    if isinstance(text, Refusal):
        ending = {"stop_reason": "refusal", "stop_details": {"type": "refusal", "explanation": text}}
    yield {"type": "message_start", "message": begun}
    yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
    for line in text.splitlines(keepends=True):
        yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": line}}
    yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": REPLY_TOKENS}}
    yield {"type": "message_stop"}


def _responses_events(whole, text):
    place = {"item_id": "2", "output_index": 0, "content_index": 0}
    kind = "refusal" if isinstance(text, Refusal) else "output_text"
    if isinstance(text, Cached):
        whole["usage"]["input_tokens_details"]["cache_write_tokens"] = PROMPT_TOKENS
    yield {"type": "response.created", "response": whole | {"status": "in_progress", "output": [], "usage": None}}
    for line in text.splitlines(keepends=True):
        yield {"type": f"response.{kind}.delta", "delta": line, "logprobs": []} | place
    yield {"type": "response.output_item.done", "item": whole["output"][0], "output_index": 0}
    yield {"type": f"response.{whole['status']}", "response": whole}


def _chat_events(whole, text):
    chunk = whole | {"object": "chat.completion.chunk", "usage": None}
    kind = "refusal" if isinstance(text, Refusal) else "content"
    cached = {"prompt_tokens_details": {"cache_write_tokens": PROMPT_TOKENS}} if isinstance(text, Cached) else {}
    for line in text.splitlines(keepends=True):
        yield chunk | {"choices": [{"index": 0, "delta": {kind: line}}]}
    yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": whole["choices"][0]["finish_reason"]}]}
    yield chunk | {"choices": [], "usage": whole["usage"] | cached}


def stream(path, text):
    """The reply as server-sent events."""
    protocol = _anthropic_events if "/messages" in path else _responses_events if "/responses" in path else _chat_events
    events = list(protocol(completion(path, text), text))
    for event in events[:-2] if isinstance(text, Broken) else events:
        time.sleep(SLOW_SECONDS if isinstance(text, Slow) else 0)
        name = f"event: {event['type']}\n" if "type" in event else ""
        yield f"{name}data: {json.dumps(event)}\n\n"


def _strings(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] if isinstance(value, str) else [text for item in items for text in _strings(item)]


@contextlib.contextmanager
def serve(answer):
    """`answer` gets each prompt. The server's `requests` hold prompt, body and headers."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append((prompt := max(_strings(body), key=len), body, str(self.headers)))
            reply = answer(prompt)
            status = 200
            kind = "application/json"
            if isinstance(reply, Raw):
                status = reply.status
                pieces = [reply.body]
            elif body.get("stream"):
                kind = "text/event-stream"
                pieces = stream(self.path, reply)
            else:
                pieces = [json.dumps(completion(self.path, reply))]
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.send_header("Retry-After", "0.01")
                self.end_headers()
                for piece in pieces:
                    self.wfile.write(piece.encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
