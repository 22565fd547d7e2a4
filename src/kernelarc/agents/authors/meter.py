"""What language models have used of a campaign's limits. A request is paid for in advance, so none can overrun them."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kernelarc.agents.protocol import Finished
from kernelarc.store.records import Charge, Usage

_LEAST_REPLY = 256
# Anthropic and OpenAI both charge 1.25 times the price for a token that they cache, which they may do unasked.
_CACHING_SURCHARGE = 0.25
_HOURLY_SURCHARGE = 0.75  # on top of that


class Price(NamedTuple):
    """Dollars a token."""

    prompt: float
    reply: float


class Tokens(NamedTuple):
    prompt: int
    reply: int
    cached: int = 0  # of the prompt's, those that were written to the provider's cache
    cached_for_an_hour: int = 0  # of those

    @classmethod
    def at_most(cls, prompt: int, reply: int) -> "Tokens":
        return cls(prompt, reply, cached=prompt)

    def usage(self, price: Price | None) -> Usage:
        billed = self.prompt + self.cached * _CACHING_SURCHARGE + self.cached_for_an_hour * _HOURLY_SURCHARGE
        dollars = billed * price.prompt + self.reply * price.reply if price else 0.0
        return Usage(tokens=self.prompt + self.reply, dollars=dollars)


def _total(usages: Sequence[Charge]) -> Usage:
    return Usage(tokens=sum(usage.tokens for usage in usages), dollars=sum(usage.dollars for usage in usages))


class Meter:
    def __init__(self, used: Usage, tokens: int | None, dollars: float | None, save: Callable[[Usage], None]) -> None:
        self.used = used
        self._by_author = dict(used.authors)
        self._tokens = tokens
        self._dollars = dollars
        self._save = save
        self._held: list[Usage] = []
        self._changed = threading.Condition()

    def _affordable(self, prompt: int, reply: int, price: Price | None) -> int:
        spoken_for = _total([self.used, *self._held, Tokens.at_most(prompt, 0).usage(price)])
        if self._tokens is not None:
            reply = min(reply, self._tokens - spoken_for.tokens)
        if self._dollars is not None and price:
            left = self._dollars - spoken_for.dollars
            reply = 0 if left < 0 else min(reply, int(left / price.reply)) if price.reply else reply
        return reply

    @contextlib.contextmanager
    def reserve(self, prompt: int, wanted: int, price: Price | None) -> Iterator[int]:
        """Yields how many tokens the reply may have. Raises Finished."""
        with self._changed:
            self._changed.wait_for(lambda: not self._held or self._affordable(prompt, wanted, price) == wanted)
            if (reply := self._affordable(prompt, wanted, price)) < min(wanted, _LEAST_REPLY):
                raise Finished(f"another turn would pass the limit, at {self}")
            held = Tokens.at_most(prompt, reply).usage(price)
            self._held.append(held)
            self._record()
        try:
            yield reply
        finally:
            with self._changed:
                self._held.remove(held)
                self._changed.notify_all()
                self._record()

    def charge(self, tokens: Tokens, price: Price | None, author: str) -> None:
        """For a request that holds a reservation."""
        with self._changed:
            self.used = _total([self.used, tokens.usage(price)])
            own = _total([self._by_author.get(author, Charge()), tokens.usage(price)])
            self._by_author[author] = Charge(tokens=own.tokens, dollars=own.dollars)

    @contextlib.contextmanager
    def limited_to(self, share: float) -> Iterator[None]:
        """Meanwhile, only that share of what is left may be used. No request is open as it begins or ends."""
        tokens = self._tokens
        dollars = self._dollars
        if tokens is not None:
            self._tokens = self.used.tokens + int(share * (tokens - self.used.tokens))
        if dollars is not None:
            self._dollars = self.used.dollars + share * (dollars - self.used.dollars)
        try:
            yield
        finally:
            self._tokens = tokens
            self._dollars = dollars

    def _record(self) -> None:
        """Under a limit, open requests count at their caps, so that killing the process hides none from a resume."""
        is_limited = self._tokens is not None or self._dollars is not None
        counted = _total([self.used, *self._held]) if is_limited else self.used
        self._save(counted.model_copy(update={"authors": dict(self._by_author)}))

    def __str__(self) -> str:
        tokens = f"{self.used.tokens:,}{'' if self._tokens is None else f' of {self._tokens:,}'} tokens"
        if self._dollars is not None:
            return f"{tokens}, ${self.used.dollars:.2f} of ${self._dollars:.2f}"
        return f"{tokens}, ${self.used.dollars:.2f}" if self.used.dollars else tokens
