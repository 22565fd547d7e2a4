"""A language model as a writer: what each request costs, and what each failure means."""

import asyncio
import re
import threading
from collections.abc import Callable, Mapping

from pydantic_ai import ModelResponse, exceptions

from kernelarc.agents.authors.author import Answer, TooLong
from kernelarc.agents.authors.client import Request
from kernelarc.agents.authors.endpoint import Endpoint
from kernelarc.agents.authors.intake import cleaned, one_paragraph
from kernelarc.agents.authors.meter import Meter, Tokens
from kernelarc.agents.authors.reply import Unusable
from kernelarc.agents.protocol import Finished, Paused
from kernelarc.guard.fault import Cancelled

_CHARACTERS_PER_TOKEN = 2.5  # few, so that a limit holds for code and tables too
_POLL_SECONDS = 0.1
_RETRY_SECONDS = (0.5, 1.0)  # unless the server names a time; after those, the agent pauses
_LONGEST_RETRY_SECONDS = 60.0
_AMPLE_REPLY = 16_000  # where prompt and reply share a context, a longer reply gives way before the brief does
_SHORT_REPLY = 2048
_PASSING = (409, 425, 429)
_TIMED_OUT = (408, 504, 524)  # the model may have gone on working
_CONTEXT = re.compile(
    r"(?i)context (size|length|window|limit)|model length|(prompt|input|request)( is)? too (long|large)"
)
_COUNTS_THE_REPLY = re.compile(r"(?i)max_\w*tokens|output tokens|in the completion")
_WHOLE_CONTEXT = re.compile(r"greater than max_model_len\D*(\d*)")  # vLLM
_REPLY_LIMIT = re.compile(r"(?:at most|<=|\d >) (\d+)(?: completion tokens|, which is the maximum|, but got)")
_CUT_OFF = re.compile(r"output limit was reached")  # OpenAI, when a model has thought all its tokens away
_NO_STREAMS = re.compile(r"(?i)\bstream(ing|_options)?\b")


class _Adjusted(Exception):
    """The server has shown a limit of its own, and the next request keeps to it."""


class _Busy(Paused):
    """A failure that cost nothing, and may be over in a moment."""


class ModelWriter:
    works_on_files = False

    def __init__(
        self,
        endpoint: Endpoint,
        reply_tokens: int,
        meter: Meter,
        stop: threading.Event,
        report: Callable[[str], None],
        effort: str | None = None,
        author: str = "",
    ) -> None:
        self._author = author
        self._endpoint = endpoint
        self._reply_tokens = reply_tokens
        self._meter = meter
        self._stop = stop
        self._report = report
        self._effort = effort
        self._streams = True

    def ask(self, text: str, files: Mapping[str, str]) -> Answer:
        text = cleaned(text)  # the user's own code may hold a key
        waits = list(_RETRY_SECONDS)
        while True:
            try:
                return self._ask_once(text)
            except _Adjusted as adjustment:
                self._report(str(adjustment))
            except _Busy as busy:
                if not waits or busy.seconds > _LONGEST_RETRY_SECONDS:
                    raise
                usual = waits.pop(0)
                if self._stop.wait(busy.seconds or usual):
                    raise Cancelled from None

    def _ask_once(self, text: str) -> Answer:
        price = self._endpoint.price
        estimate = _tokens_in(text)
        with self._meter.reserve(estimate, self._reply_tokens, price) as allowed:
            request = Request(self._endpoint, text, allowed, self._effort, self._streams)
            try:
                response = asyncio.run(self._unless_stopped(request))
            except Exception as error:  # a server may send anything, and that must not end the campaign
                if _may_be_billed(request, error):
                    self._meter.charge(Tokens.at_most(estimate, allowed), price, self._author)
                if isinstance(error, Cancelled):
                    raise
                raise self._meaning(error, request) from None
            used = _tokens_used(response, estimate, allowed)
            self._meter.charge(used, price, self._author)
        self._report(f"{used.prompt:,} tokens in and {used.reply:,} out; so far {self._meter}")
        if response.finish_reason == "length":
            raise self._cut_off(allowed, used.reply)
        if response.finish_reason == "content_filter":
            why = (response.provider_details or {}).get("refusal") or "no reason was given"
            raise Unusable(f"the model or its provider refused to answer: {one_paragraph(str(why), 300)}")
        return Answer(response.text or "")

    async def _unless_stopped(self, request: Request) -> ModelResponse:
        sending = asyncio.ensure_future(request.send())
        while not self._stop.is_set():
            if (await asyncio.wait([sending], timeout=_POLL_SECONDS))[0]:
                response = sending.result()
                ending = response.finish_reason or (response.provider_details or {}).get("finish_reason")
                if ending in (None, "error"):
                    raise ValueError("the answer broke off")
                return response
        raise Cancelled  # `asyncio.run` cancels the request

    def _cut_off(self, allowed: int, used: int) -> Exception:
        if allowed < self._reply_tokens:
            return Finished(f"its last answer was cut off by the limit, at {self._meter}")
        return Unusable(f"your answer was cut off after {used:,} tokens; think less, send less, or send edits")

    def _meaning(self, error: Exception, request: Request) -> Exception:
        address = self._endpoint.address
        status = request.status
        detail = _detail(error)
        said = one_paragraph(detail, 300)
        if _CUT_OFF.search(detail):
            return self._cut_off(request.reply_tokens, request.reply_tokens)
        if not request.is_sent:
            return _Busy(f"{address} does not answer ({said})")
        if isinstance(error, exceptions.ModelTimeoutError) and status < 400:
            return Paused(f"{address} fell silent, and the request is counted at its cap ({said})")
        reason = f"{address} answered {status} for {self._endpoint.model}: {said}"
        if isinstance(error, exceptions.ModelQuotaExceededError):
            return Finished(reason)
        if status in _PASSING or status in _TIMED_OUT or (status >= 500 and not _CONTEXT.search(detail)):
            kind = Paused if status in _TIMED_OUT else _Busy
            return kind(reason, getattr(error, "retry_after", None) or 0.0)
        if shorter := _shorter_reply(detail, request.reply_tokens):
            self._reply_tokens = shorter
            return _Adjusted(f"replies are now limited to {shorter:,} tokens, since {reason}")
        if isinstance(error, exceptions.ModelContextWindowExceededError) or status == 413 or _CONTEXT.search(detail):
            if _COUNTS_THE_REPLY.search(detail):
                self._reply_tokens = min(self._reply_tokens, max(request.reply_tokens // 2, _SHORT_REPLY))
            return TooLong(reason)
        if status < 400:
            return Paused(f"{address} sent no usable reply ({said})")
        if status in (400, 422) and self._streams and _NO_STREAMS.search(detail):
            self._streams = False
            return _Adjusted(f"replies are no longer streamed, since {reason}")
        return Finished(reason)


def _detail(error: Exception) -> str:
    return str(getattr(error, "body", None) or getattr(error, "message", None) or error) or type(error).__name__


def _may_be_billed(request: Request, error: Exception) -> bool:
    """Only a request that never left, or that the server turned away, is known to be free."""
    is_turned_away = request.status >= 400 and request.status not in _TIMED_OUT and not _CUT_OFF.search(_detail(error))
    return request.is_sent and not is_turned_away


def _shorter_reply(complaint: str, asked: int) -> int | None:
    """What to ask for next, if the server complains that the reply may be too long."""
    shorter = asked
    if found := _WHOLE_CONTEXT.search(complaint):
        shorter = min(int(found[1] or asked), asked) // 2
    elif found := _REPLY_LIMIT.search(complaint):
        shorter = int(found[1]) if _COUNTS_THE_REPLY.search(complaint) else asked
    elif _CONTEXT.search(complaint) and _COUNTS_THE_REPLY.search(complaint):
        shorter = max(asked // 2, _AMPLE_REPLY)
    return shorter if 0 < shorter < asked else None


def _tokens_used(response: ModelResponse, estimate: int, allowed: int) -> Tokens:
    """Some servers count nothing, and the limits must still hold."""
    usage = response.usage
    written = "".join(str(getattr(part, "content", "")) for part in response.parts)  # thoughts too
    return Tokens(
        prompt=usage.input_tokens or estimate,
        reply=usage.output_tokens or min(_tokens_in(written), allowed),
        cached=usage.cache_write_tokens,
        cached_for_an_hour=usage.cache_write_1h_tokens,
    )


def _tokens_in(text: str) -> int:
    return int(len(text.encode(errors="replace")) / _CHARACTERS_PER_TOKEN)
