"""Language-model agents, through the providers' real clients."""

import itertools
import json
import os
import socket
import threading
import time

import pytest

from kernelarc.agents.authors.author import TooLong
from kernelarc.agents.authors.endpoint import find_endpoint
from kernelarc.agents.authors.meter import Meter, Price
from kernelarc.agents.authors.reply import Unusable
from kernelarc.agents.protocol import Finished, Paused
from kernelarc.campaign.settings import Authors, Settings
from kernelarc.campaign.team import Team
from kernelarc.guard.fault import Cancelled
from kernelarc.problem.errors import InputError
from kernelarc.store.folder import read_campaign
from kernelarc.store.records import Usage
from tests.support.helpers import json_of, kernelarc, sleepy
from tests.support.providers import (
    PROMPT_TOKENS,
    RATE_LIMITED,
    REPLY_TOKENS,
    Broken,
    Cached,
    Cut,
    Raw,
    Refusal,
    Slow,
    serve,
)

pytest.importorskip("pydantic_ai")
KEY = "sk-made-up-for-this-test"
KEYS = {"ANTHROPIC_API_KEY": KEY, "OPENAI_API_KEY": KEY}
REFUSED = Raw(401, json.dumps({"error": {"type": "authentication_error", "message": f"{KEY} has expired"}}))


def whole(hypothesis, source):
    return f"PRIVATE REASONING\n\nHypothesis: {hypothesis}\n\nFILE solution.py\n```python\n{source}```"


def edit(old, new):
    return f"Hypothesis: an edit\nEDIT solution.py\n```\n<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n```"


LEAKS = "import os\nassert not [text for text in os.environ.values() if 'made-up' in text]\n"
# Each reply, and what the prompt that it answers must hold.
SCRIPT = [
    (RATE_LIMITED, "The reference above"),
    (whole("wrong factor", LEAKS + sleepy(8, "x * 3")), "# Your strategy: fewer, larger kernels"),
    (Cut(whole("cut", sleepy(1))[:-20]), "INCORRECT_NUMERICAL: n=8"),
    (edit("x * 4", "x * 2"), "cut off after 100 tokens"),
    (edit("x * 3", "x * 2"), "edit 1, of solution.py, does not apply"),
    (Raw(200, "<html>"), "keep, fastest on 2 of 2 shapes"),
    (whole("again", f"# {KEY}\n" + LEAKS + sleepy(8)), "Profile of #"),
    ("Read: #0", "that is a duplicate of #"),
    ("I am not sure.", "# Attempt #0, by baseline"),
    ("Still not sure.", "holds no file and no edit"),
    ("Strategy: larger, fewer kernels with intermediates kept out of memory", "# Draft a new strategy"),
    ("Strategy: sleep by size\nPlaybook: scheduling\nPlan: make the pause a knob", "too much like llm-1's"),
    (whole(f"a knob {KEY}", "KNOBS = {'PAUSE': [1, 4]}\nPAUSE = 4\n" + sleepy("PAUSE")), "make the pause a knob"),
]


def test_a_campaign_survives_every_kind_of_reply(campaign):
    replies = iter(reply for reply, _ in SCRIPT)
    with serve(lambda _: next(replies, REFUSED)) as server:
        options = ["--llm", "anthropic:scripted", "--llm-url", server.address, "--agents", 1, "--price", "10,100"]
        finished = kernelarc("optimize", campaign, *options, "--json", env=os.environ | KEYS)
    summary = json.loads(finished.stdout)
    prompts = [prompt for prompt, _, _ in server.requests]
    for prompt, (_, expected) in zip(prompts[:-1], SCRIPT, strict=True):
        assert expected in prompt
    assert all(KEY in headers for _, _, headers in server.requests)
    assert "Your attempts" not in prompts[-2] and not any("PRIVATE" in prompt for prompt in prompts)  # a clean context
    author = next(agent for agent in summary["agents"] if agent["name"] == "llm-1")
    assert author["outcomes"] == {"keep": 2, "lateral": 0, "revert": 0, "reject": 1}
    assert (author["strategy"], author["role"], author["drafts"]) == ("sleep by size", "exploit", 1)
    assert all(shape["choice"].endswith("by llm-1 (PAUSE=1)") for shape in summary["shapes"])
    answered = len(SCRIPT) - 2
    unreadable = int(len(prompts[5].encode()) / 2.5)  # counted as its estimated prompt and the longest reply
    assert summary["cost"]["tokens"] == answered * (PROMPT_TOKENS + REPLY_TOKENS) + unreadable + 32_000
    assert summary["cost"]["dollars"] == pytest.approx(answered * 0.02 + unreadable * 1.25e-5 + 3.2)
    assert "answered 401" in finished.stderr and "so far 1,100 tokens, $0.02" in finished.stderr
    assert KEY not in finished.stderr and KEY.encode() not in (campaign / "campaign.db").read_bytes()


def test_authors_get_their_share_of_a_candidate_limit_and_see_only_each_others_conclusions(campaign):
    numbers = iter(range(100))
    with serve(lambda _: whole(f"idea {(n := next(numbers))}", sleepy(n, "x * 3"))) as server:
        options = ["--llm", "vllm:scripted", "--llm-url", server.address, "--agents", 2, "--candidates", 8]
        summary = json_of("optimize", campaign, *options, "--device", "cpu", env=os.environ | KEYS)
    authors = [agent for agent in summary["agents"] if agent["name"].startswith("llm-")]
    assert summary["candidates"] == 8 and len({agent["strategy"] for agent in authors}) == 2
    assert len(server.requests) == sum(agent["candidates"] for agent in authors) >= 4  # no answer is thrown away
    assert any("trap #" in prompt and ": idea " in prompt for prompt, _, _ in server.requests)
    assert not any("PRIVATE" in prompt or KEY in headers for prompt, _, headers in server.requests)


def test_a_resumed_campaign_asks_a_model_that_had_given_up(campaign):
    numbers = itertools.count()
    with serve(lambda _: whole("none", f"def run({next(numbers)}\n")) as server:
        options = ["--llm", "vllm:scripted", "--llm-url", server.address, "--agents", 1]
        first, second = (json_of("optimize", campaign, *options) for _ in range(2))
    assert first["stopped"] == "a plateau of all agents" and second["candidates"] > first["candidates"] > 8


@pytest.fixture
def dead_address():
    with socket.socket() as bound:  # it never listens
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def test_a_dead_endpoint_pauses_its_agents_and_the_others_go_on(campaign, dead_address):
    summary = json_of("optimize", campaign, "--llm", "ollama:absent", "--llm-url", dead_address, "--candidates", 2)
    assert summary["final"] and summary["candidates"] == 2 and summary["cost"]["tokens"] == 0
    pauses = [event["text"] for event in summary["log"] if event["kind"] == "pause"]
    assert pauses and all("does not answer" in text and "again in 16 s" not in text for text in pauses)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--llm", "anthropic:any"], "set ANTHROPIC_API_KEY"),
        (["--llm", "gpt"], "PROVIDER:MODEL"),
        (["--llm", "vllm:any", "--llm-url", "http://me:secret@127.0.0.1:1"], "no password"),
        (["--llm", "vllm:any", "--max-cost", "1"], "give --price"),
        (["--max-tokens", "1000"], "need --llm"),
        (["--agent-command", "no-such-program -p"], "no-such-program"),
    ],
)
def test_what_is_missing_is_said_before_any_work(options, message, tmp_path):
    environment = {name: text for name, text in os.environ.items() if not name.startswith("ANTHROPIC")}
    finished = kernelarc("optimize", "demo", *options, cwd=tmp_path, env=environment)
    assert finished.returncode == 2 and message in finished.stderr and finished.stderr.count("\n") == 1
    assert "secret" not in finished.stderr and not any(tmp_path.iterdir())


def writer_for(provider, address, meter=None, stop=None, reply_tokens=4000, effort=None):
    from kernelarc.agents.authors.model import ModelWriter  # needs the optional extra

    endpoint = find_endpoint(f"{provider}:scripted", address, Price(1e-5, 1e-4), needs_price=True)
    meter = meter or Meter(Usage(), None, None, lambda _: None)
    return ModelWriter(endpoint, reply_tokens, meter, stop or threading.Event(), lambda _: None, effort)


OVERFLOW = {"error": {"code": 400, "message": "request (9031 tokens) exceeds the available context size (8192 tokens)"}}


@pytest.mark.parametrize(
    ("provider", "limit"),
    [("anthropic", "max_tokens"), ("openai-responses", "max_output_tokens"), ("ollama", "max_tokens")],
)
def test_each_protocols_failures_have_a_meaning(provider, limit, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    script = [
        (Cut("half"), Unusable),
        (Raw(200, "{}"), Paused),
        (Raw(400, json.dumps(OVERFLOW)), TooLong),
        (Raw(400, json.dumps({"error": {"message": "The prompt is longer than the maximum model length"}})), TooLong),
        (Raw(404, "{}"), Finished),
    ]
    replies = iter(["fine", *(reply for reply, _ in script)])
    with serve(lambda _: next(replies, RATE_LIMITED)) as server:
        writer = writer_for(provider, server.address)
        assert writer.ask("a long enough prompt", {}).text == "fine" and server.requests[0][1][limit] == 4000
        for _, meaning in [*script, (RATE_LIMITED, Paused)]:
            with pytest.raises(meaning):
                writer.ask("a long enough prompt", {})
    assert len(server.requests) == 1 + len(script) + 3


@pytest.mark.parametrize(("tokens", "dollars"), [(6000, None), (None, 0.125)])
def test_agents_side_by_side_never_pass_a_limit(tokens, dollars):
    meter = Meter(Usage(), tokens, dollars, lambda _: None)

    def spend():
        with pytest.raises(Finished, match="limit"):
            while True:
                writer_for("vllm", server.address, meter).ask("x" * 3 * PROMPT_TOKENS, {})

    with serve(lambda _: "fine") as server:
        for thread in [thread for thread in (threading.Thread(target=spend) for _ in range(3)) if not thread.start()]:
            thread.join()
    assert (meter.used.tokens, meter.used.dollars) == (5500, pytest.approx(0.1))
    assert server.requests[-1][1]["max_tokens"] < 500


def test_the_end_of_a_campaign_does_not_wait_for_a_slow_model_and_counts_its_request():
    stop = threading.Event()
    saved = []
    meter = Meter(Usage(), 10_000, None, saved.append)
    with serve(lambda _: stop.set() or time.sleep(600)) as server, pytest.raises(Cancelled):
        writer_for("vllm", server.address, meter, stop).ask("a long enough prompt", {})
    assert [usage.tokens for usage in saved] == [4008, 4008]  # the first is what a killed process leaves


def error(status, message):
    return Raw(status, json.dumps({"error": {"message": message}}))


@pytest.mark.parametrize("provider", ["anthropic", "openai", "openai-responses"])
def test_a_reply_is_streamed_and_whatever_may_be_billed_is_charged(provider, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setattr("kernelarc.agents.authors.client.SILENCE_SECONDS", 0.8)
    meter = Meter(Usage(), None, None, lambda _: None)
    at_the_cap = 8 * 1.25e-5 + 4000 * 1e-4
    script = [
        (lambda: Slow("line\n" * 18), None, "", 0.02),  # it takes longer than silence may
        (lambda: Cached("fine"), None, "", 0.0225),
        (lambda: time.sleep(3) or "late", Paused, "fell silent", at_the_cap),
        (lambda: Broken("half\nof it"), Paused, "no usable reply", at_the_cap),
        (lambda: error(504, "gateway"), Paused, "504", at_the_cap),
        (lambda: error(400, "max_tokens or model output limit was reached."), Unusable, "cut off", at_the_cap),
        (lambda: Refusal("not this"), Unusable, "refused to answer: not this", 0.02),
    ]
    with serve(lambda _: script[len(server.requests) - 1][0]()) as server:
        writer = writer_for(provider, server.address, meter, effort="low")
        for reply, meaning, words, dollars in script:
            before = meter.used.dollars
            if meaning:
                with pytest.raises(meaning, match=words):
                    writer.ask("a long enough prompt", {})
            else:
                assert writer.ask("a long enough prompt", {}).text == reply()
            assert meter.used.dollars - before == pytest.approx(dollars), words
    assert len(server.requests) == len(script)
    body = server.requests[0][1]
    assert body.get("thinking") or body.get("reasoning_effort") == "low" or body["reasoning"]["effort"] == "low"


@pytest.mark.parametrize(
    ("complaint", "field", "value"),
    [
        ("max_tokens=32000 cannot be greater than max_model_len=max_total_tokens=8192.", "max_tokens", 4096),
        ("max_tokens is too large: 32000. This model supports at most 16384 completion tokens", "max_tokens", 16384),
        ("max_tokens: 32000 > 8192, which is the maximum allowed number of output tokens", "max_tokens", 8192),
        ("'max_tokens' is too large: 32000. This model's maximum context length is 32768", "max_tokens", 16000),
        ("Your organization must be verified to stream this model.", "stream", False),
    ],
)
def test_a_request_is_fitted_to_the_servers_limits_and_keeps_its_brief(complaint, field, value):
    replies = iter([error(400, complaint), "fine"])
    with serve(lambda _: next(replies)) as server:
        assert writer_for("vllm", server.address, reply_tokens=32_000).ask("a long enough prompt", {}).text == "fine"
    assert server.requests[1][1].get(field, False) == value


def test_a_key_in_the_users_code_is_not_sent(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", KEY)
    with serve(lambda _: "fine") as server:
        writer_for("vllm", server.address).ask(f"login(token={KEY!r})", {})
    assert server.requests[0][0] == "login(token='[HF_TOKEN]')"


def test_a_resume_keeps_the_campaigns_limits(campaign):
    def meter(**limits):
        with read_campaign(campaign, writes=True) as store:
            return str(Team(Settings(authors=Authors(**{"llm": "vllm:a"} | limits)), campaign).join(store))

    assert meter(max_dollars=5, price=(1, 2)) == meter() == "0 tokens, $0.00 of $5.00"
    assert meter(max_tokens=9) == "0 of 9 tokens, $0.00 of $5.00"
    with pytest.raises(InputError, match="give --price"):
        meter(llm="vllm:another")


def test_a_hosted_models_price_is_known(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    endpoint = find_endpoint("openai:gpt-4o", "http://127.0.0.1:1", None, needs_price=True)
    assert 0 < endpoint.price.prompt < endpoint.price.reply < 1e-3 and KEY not in repr(endpoint)
