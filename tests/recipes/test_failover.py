"""The failover recipe, with the real openai and anthropic SDKs pointed at loopback."""

import asyncio
import json
import threading

import anthropic
import openai
import pytest

from tests.recipes.conftest import Upstream
from tests.recipes.pages import recipe

ERROR = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


def openai_stream(*words, breaks=False):
    deltas = [{"role": "assistant"}, *({"content": word} for word in words)]
    events = [json.dumps({"choices": [{"index": 0, "delta": delta}]}) for delta in deltas]
    events.append(json.dumps({"error": ERROR["error"]}) if breaks else "[DONE]")
    return "".join(f"data: {event}\n\n" for event in events)


def anthropic_stream(*words, breaks=False):
    events = [{"type": "message_start", "message": {"role": "assistant", "content": []}}]
    events += [
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": word}}
        for word in words
    ]
    events.append(ERROR if breaks else {"type": "message_stop"})
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


STREAMS = {"openai": openai_stream, "anthropic": anthropic_stream}


@pytest.fixture
def servers(upstream, monkeypatch):
    with Upstream() as other:
        threading.Thread(target=other.serve_forever, args=[0.005]).start()
        for name, server in (("OPENAI", upstream), ("ANTHROPIC", other)):
            monkeypatch.setenv(f"{name}_BASE_URL", server.url)
            monkeypatch.setenv(f"{name}_API_KEY", "dummy")
        yield {"openai": upstream, "anthropic": other}
        other.finished.set()
        other.shutdown()


@pytest.fixture(params=["openai", "anthropic"])
def first(request):
    return request.param


@pytest.fixture(params=["sync", "async"])
def ask(request, first, servers, load, breakers):
    """Give a function that appends the answer's pieces to a list. The other provider is well."""
    second = "anthropic" if first == "openai" else "openai"
    servers[second].answer(200, STREAMS[second]("second ", "provider"))
    chat = load(recipe("integrations.md", "Failover between providers"))
    if request.param == "async":
        return lambda pieces, seconds=60: asyncio.run(ask_async(breakers, first, pieces, seconds))
    if first == "anthropic":  # The recipe the other way round.
        fail_over = dict.fromkeys(
            [Exception, anthropic.RateLimitError],
            lambda error, prompt: chat.ask.__wrapped__(prompt),
        )
        chat.answer = breakers.protect(first, fallback=fail_over)(chat.ask_anthropic.__wrapped__)

    def ask(pieces, seconds=60):
        (chat.first if first == "openai" else chat.second).timeout = seconds
        with chat.first, chat.second:
            for piece in (chat.ask if first == "openai" else chat.answer)("Hello"):
                pieces.append(piece)

    return ask


async def ask_async(breakers, first, pieces, seconds):
    """Here a hang is ended by our own timeout."""
    request = {"model": "any", "messages": [], "max_tokens": 1, "stream": True}

    async def from_openai(*_):
        async with await one.chat.completions.create(**request) as stream:
            async for chunk in stream:
                if text := chunk.choices[0].delta.content:
                    yield text

    async def from_anthropic(*_):
        async with await other.messages.create(**request) as stream:
            async for event in stream:
                if event.type == "content_block_delta":
                    yield event.delta.text

    main, spare = (from_openai, from_anthropic)[:: 1 if first == "openai" else -1]
    errors = (Exception, openai.RateLimitError, anthropic.RateLimitError)
    protected = breakers.protect(first, timeout=seconds, fallback={errors: spare})(main)
    async with (
        openai.AsyncOpenAI(max_retries=0) as one,
        anthropic.AsyncAnthropic(max_retries=0) as other,
    ):
        async for piece in protected():
            pieces.append(piece)


def test_a_healthy_provider_answers_alone(ask, first, servers, breakers):
    servers[first].answer(200, STREAMS[first]("first ", "provider"))
    ask(pieces := [])
    assert "".join(pieces) == "first provider"
    assert sum(server.hits for server in servers.values()) == 1
    assert (breakers.control.status(first).calls, breakers.control.status(first).problem) == (
        1,
        None,
    )


@pytest.mark.parametrize(
    ("fault", "failures"), [(429, 0), (500, 1), ("hang", 1), ("stream", 1), ("rejection", 0)]
)
def test_the_other_answers(ask, first, servers, breakers, fault, failures):
    if fault == "stream":
        servers[first].answer(200, STREAMS[first](breaks=True))
    elif fault == "rejection":
        breakers.control.force_open(first)
    else:
        servers[first].answer(fault, ERROR)
    ask(pieces := [], 0.2 if fault == "hang" else 60)
    assert "".join(pieces) == "second provider"
    status = breakers.control.status(first)
    assert (status.failures, status.fallbacks) == (failures, 1)


def test_two_providers_output_is_never_spliced(ask, first, servers, breakers):
    servers[first].answer(200, STREAMS[first]("first ", breaks=True))
    with pytest.raises((openai.APIError, anthropic.APIError)):
        ask(pieces := [])
    assert (pieces, sum(server.hits for server in servers.values())) == (["first "], 1)
    assert breakers.control.status(first).failures == 1


def test_a_bad_request_is_not_sent_twice(ask, first, servers):
    servers[first].answer(400, ERROR)
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)):
        ask([])
    assert sum(server.hits for server in servers.values()) == 1
