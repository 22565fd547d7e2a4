"""One request to a language model, through pydantic-ai. This is the only code that holds a key."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from pydantic_ai import ModelRequest, ModelResponse
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.models import Model

from kernelarc.agents.authors.endpoint import Endpoint

SILENCE_SECONDS = 900.0  # long, since some models send nothing while they think
_CONNECT_SECONDS = 10.0
_NO_KEY = "none"  # the clients insist on one, and would otherwise send whichever is in the environment


class Request:
    """It is sent once: a client's own retries would escape the meter."""

    def __init__(self, endpoint: Endpoint, text: str, reply_tokens: int, effort: str | None, streams: bool) -> None:
        self._endpoint = endpoint
        self._text = text
        self._effort = effort
        self._streams = streams
        self.reply_tokens = reply_tokens
        self.is_sent = False  # from then on it may be billed
        self.status = 0  # of the HTTP response, once that has begun

    async def send(self) -> ModelResponse:
        messages = [ModelRequest.user_text_prompt(self._text)]
        async with self._connected() as model:
            if not self._streams:
                return await model_request(model, messages, model_settings=self._settings())
            async with model_request_stream(model, messages, model_settings=self._settings()) as stream:
                async for _ in stream:
                    pass
            return stream.get()

    def _settings(self) -> Any:
        settings: dict[str, Any] = {"max_tokens": self.reply_tokens}
        if self._effort and self._endpoint.provider == "anthropic":  # as an effort or a budget, by the model's age
            settings["thinking"] = False if self._effort == "none" else self._effort
        elif self._effort:
            settings["openai_reasoning_effort"] = self._effort
        return settings

    async def _on_request(self, request: Any) -> None:
        request.extensions["trace"] = self._on_progress

    async def _on_progress(self, event: str, _: Any) -> None:
        if event.endswith("send_request_body.started"):
            self.is_sent = True

    async def _on_response(self, response: Any) -> None:
        self.status = response.status_code

    def _options(self, sdk: Any) -> dict[str, Any]:
        hooks = {"request": [self._on_request], "response": [self._on_response]}
        return {
            "api_key": self._endpoint.key or _NO_KEY,
            "base_url": self._endpoint.address,
            "timeout": sdk.Timeout(SILENCE_SECONDS, connect=_CONNECT_SECONDS),
            "max_retries": 0,
            "http_client": sdk.DefaultAsyncHttpxClient(event_hooks=hooks),
        }

    @contextlib.asynccontextmanager
    async def _connected(self) -> AsyncIterator[Model]:
        endpoint = self._endpoint
        if endpoint.provider == "anthropic":
            import anthropic
            from pydantic_ai.models.anthropic import AnthropicModel
            from pydantic_ai.providers.anthropic import AnthropicProvider

            async with anthropic.AsyncAnthropic(**self._options(anthropic)) as claude:
                yield AnthropicModel(endpoint.model, provider=AnthropicProvider(anthropic_client=claude))
            return
        import openai
        from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
        from pydantic_ai.profiles.openai import OpenAIModelProfile
        from pydantic_ai.providers.openai import OpenAIProvider

        async with openai.AsyncOpenAI(**self._options(openai)) as client:
            provider = OpenAIProvider(openai_client=client)
            if endpoint.provider == "openai-responses":
                yield OpenAIResponsesModel(endpoint.model, provider=provider)
                return
            profile = OpenAIModelProfile(
                # Ollama knows only the older name of the limit, and OpenAI's reasoning models only the newer.
                openai_chat_supports_max_completion_tokens=endpoint.provider == "openai",
                openai_chat_streaming_requires_finish_reason=True,  # or half an answer would look whole
            )
            yield OpenAIChatModel(endpoint.model, provider=provider, profile=profile)
