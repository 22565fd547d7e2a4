"""Where a language model is, and its key and price. Everything here is settled before any work starts."""

import importlib.util
import os
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import urlsplit

from kernelarc.agents.authors.meter import Price
from kernelarc.problem.errors import InputError


class _Provider(NamedTuple):
    key: str  # the variable that holds it
    address: str
    moved_by: str = ""  # the variable that overrides the address; only hosted providers have one


_OPENAI = _Provider("OPENAI_API_KEY", "https://api.openai.com/v1", "OPENAI_BASE_URL")
_PROVIDERS = {
    "anthropic": _Provider("ANTHROPIC_API_KEY", "https://api.anthropic.com", "ANTHROPIC_BASE_URL"),
    "openai": _OPENAI,
    "openai-responses": _OPENAI,
    "vllm": _Provider("VLLM_API_KEY", "http://127.0.0.1:8000/v1"),
    "llama.cpp": _Provider("LLAMA_API_KEY", "http://127.0.0.1:8080/v1"),
    "ollama": _Provider("OLLAMA_API_KEY", "http://127.0.0.1:11434/v1"),
}


@dataclass(frozen=True)
class Endpoint:
    provider: str
    model: str
    address: str
    key: str = field(repr=False)
    price: Price | None


def find_endpoint(spec: str, address: str | None, price: Price | None, *, needs_price: bool) -> Endpoint:
    name, _, model = spec.strip().partition(":")
    if name not in _PROVIDERS or not model:
        raise InputError(f"--llm is PROVIDER:MODEL, with one of {', '.join(_PROVIDERS)}; not {spec!r}")
    provider = _PROVIDERS[name]
    address = _checked(address or os.environ.get(provider.moved_by) or provider.address, name)
    is_hosted = bool(provider.moved_by) and address == provider.address
    key = os.environ.get(provider.key, "").strip()
    if not key and (is_hosted or name == "anthropic"):
        raise InputError(f"--llm {spec} needs a key: set {provider.key}")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{provider.key} holds characters that no key has")
    if not all(map(importlib.util.find_spec, ("pydantic_ai", "anthropic" if name == "anthropic" else "openai"))):
        raise InputError("--llm needs an optional extra: pip install 'kernelarc[llm]'")
    price = price or (_listed_price(name.partition("-")[0], model) if provider.moved_by else None)
    if needs_price and not price:
        raise InputError(f"--max-cost needs the price of {model}, which is not known: give --price, or --max-tokens")
    return Endpoint(name, model, address, key, price)


def _checked(address: str, provider: str) -> str:
    try:
        parts = urlsplit(address := address.strip().rstrip("/"))
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.netloc or parts.query:
        raise InputError("a model's address is like http://127.0.0.1:8000/v1, with no password or query in it")
    if provider == "anthropic":  # its client adds the version
        return address.removesuffix("/v1")
    return address if parts.path else f"{address}/v1"


def _listed_price(provider: str, model: str) -> Price | None:
    import genai_prices

    sample = 1000  # under every provider's long-context tier
    try:
        usage = genai_prices.Usage(input_tokens=sample, output_tokens=sample)
        found = genai_prices.calc_price(usage, model, provider_id=provider)
    except LookupError:
        return None
    return Price(float(found.input_price) / sample, float(found.output_price) / sample)
