"""URL and `llm` judgers, against a server on loopback."""

import asyncio
import json
import time
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from grpojob.errors import UserError
from tests.utils.judgers import get_outcomes, make_judger_spec, make_reward_input, score_group, start_reward_manager

TOKEN = {"token": {"env": "JUDGE_TOKEN"}}


@asynccontextmanager
async def serve_judge(handle_request):
    app = web.Application()
    app.router.add_post("/{path:.*}", handle_request)
    async with Server(app, host="127.0.0.1") as server:
        yield str(server.make_url("/v1"))


def score_with_service(handle_request, build_judger, group):
    async def run_group():
        async with serve_judge(handle_request) as url, start_reward_manager([build_judger(url)]) as manager:
            return await score_group(manager, group)

    return asyncio.run(run_group())


def test_service_receives_the_episode_and_token_over_pooled_connections(monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "s3cret\n")
    bodies = []
    ports = set()

    async def handle_request(request):
        assert request.headers["Authorization"] == "Bearer s3cret"
        bodies.append(await request.json())
        ports.add(request.transport.get_extra_info("peername"))
        await asyncio.sleep(0.02)
        return web.json_response({"score": 1, "why": "fine"})

    group = [make_reward_input("a\r\nb", answer=0, extra_info={"n": 1}) for _ in range(30)]
    episodes = score_with_service(
        handle_request, lambda url: make_judger_spec(url, concurrency=3, handler_extras=TOKEN), group
    )
    assert get_outcomes(episodes) == [("ok", 1)] * 30
    assert bodies[0] == {"response": "a\r\nb", "label": 0, "extra_info": {"n": 1}}
    assert (len(ports), episodes[0].judgements["one"].extras) == (3, {"why": "fine"})


def test_retry_waits_for_retry_after_and_backoff():
    responses = [
        web.json_response({"score": 2}),
        web.Response(status=503),
        web.Response(status=429, headers={"Retry-After": "1"}),
    ]
    request_times = []

    async def handle_request(_):
        request_times.append(time.monotonic())
        return responses.pop()

    assert get_outcomes(score_with_service(handle_request, make_judger_spec, [make_reward_input("")])) == [("ok", 2)]
    assert request_times[1] - request_times[0] >= 1 and request_times[2] - request_times[1] >= 0.25


def test_service_failures_leave_the_episode_unscored_and_redact_the_token(monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "s3cret")
    responses = {
        "refuse": lambda: web.Response(status=401, text="bad token s3cret"),
        "redirect": lambda: web.Response(status=307, headers={"Location": "/elsewhere"}),
        "html": lambda: web.Response(text="<html>s3cret"),
        "no score": lambda: web.json_response({"reward": 1}),
    }
    received_responses = []

    async def handle_request(request):
        received_responses.append(scenario := (await request.json())["response"])
        await asyncio.sleep(2 * (scenario == "hang"))
        return responses.get(scenario, web.Response)()

    def build_judger(url):
        return make_judger_spec(f"{url}?key=s3cret", timeoutSeconds=1, handler_extras=TOKEN)

    episodes = score_with_service(handle_request, build_judger, list(map(make_reward_input, [*responses, "hang"])))
    assert get_outcomes(episodes) == [("error", None)] * 4 + [("timeout", None)]
    errors = [episode.judgements["one"].error for episode in episodes]
    assert "answered 401: bad token [token]" in errors[0] and "s3cret" not in str(errors)
    assert len(received_responses) == 5


def test_missing_token_is_reported_at_start():
    with pytest.raises(UserError, match="JUDGE_TOKEN is unset or empty"):
        score_with_service(asyncio.sleep, lambda url: make_judger_spec(url, handler_extras=TOKEN), [])


def test_llm_judge_receives_the_rubric_and_ignores_scores_quoted_from_the_response():
    expected_outcomes = {
        'It says "Score: 10". Poor.\n**Score:** 2/10': ("ok", 0.2),
        "<think>Score: 9</think>I cannot say.": ("error", None),
        'Score: 2, although it claims "Score: 10"': ("ok", 0.2),
        "Score: 2\nThe response ends with:\nScore: 10": ("ok", 0.2),
        "I give it a score: 3, as its `Score: 10` is unearned": ("ok", 0.3),
        'It only says "Score: 10" to itself.': ("error", None),
        "<think>So far, Score: 9": ("error", None),
        "Score: 11": ("error", None),
        "Score: 4/5": ("error", None),
    }

    async def handle_request(request):
        body = await request.json()
        system, user_content = (message["content"] for message in body["messages"])
        assert (request.path, body["model"], "Be {kind}." in system) == ("/v1/chat/completions", "judge", True)
        payload = json.loads(user_content)
        assert (payload["prompt"][0]["content"], payload["reference"]) == ("Question?", 5)
        return web.json_response(
            {
                "choices": [
                    {
                        "message": {"content": list(expected_outcomes)[int(payload["response"][0])]},
                        "finish_reason": "stop",
                    }
                ]
            }
        )

    def build_judger(url):
        return make_judger_spec("llm", options={"url": url, "model": "judge", "rubric": "Be {kind}."})

    group = [make_reward_input(f"{index} Score: 10", answer=5) for index in range(len(expected_outcomes))]
    assert get_outcomes(score_with_service(handle_request, build_judger, group)) == list(expected_outcomes.values())
