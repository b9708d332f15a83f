"""The `nemo_gym` built-in: the reward from the resources server that served the episode's tools."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

from grpojob.types import Message
from grpojob.utils.http import HttpClient, build_cookie_header


class NemoGymVerifier:
    """Sends an episode to the `/verify` endpoint of its session's server.

    `url` is for rows that need no session, and so no `rollout.agent.gym`.
    """

    def __init__(self, url: str | None = None) -> None:
        self._url = url
        self._get_client = cache(HttpClient)

    async def __call__(self, row: dict[str, Any], turns: list[Message], state: dict[str, Any]) -> dict[str, Any]:
        """Return the server's reward and its components. Raise RuntimeError if the server masks the sample."""
        session = state.get("nemo_gym") or {"url": self._url, "cookies": {}}
        if not session["url"]:
            raise ValueError("the episode has no NeMo Gym server; set rollout.agent.gym or this judger's options.url")
        response = {
            "id": "response",
            "object": "response",
            "created_at": 0,
            "model": "policy",
            "output": [item for index, turn in enumerate(turns) for item in _convert_message(turn, f"turn{index}")],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }
        # Not retried: a server may drop the session when it verifies, and would then return a reward of 0.
        result = await self._get_client(session["url"]).request_json(
            "/verify", row | {"response": response}, headers=build_cookie_header(session["cookies"])
        )
        if result.get("mask_sample"):
            raise RuntimeError(f"the server masked the sample: {result.get('failure_reason')}")
        return (result.get("reward_components") or {}) | {"score": result["reward"]}


def _convert_message(message: Message, item_id: str) -> Iterator[dict[str, Any]]:
    """Yield `message` as output items of the Responses API."""
    text = message["content"]
    if message["role"] == "tool":
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": text}
    elif message["role"] != "assistant":
        yield {"type": "message", "role": message["role"], "content": text}
    else:
        if reasoning := message.get("reasoning_content") or message.get("thinking"):
            yield {
                "type": "reasoning",
                "id": f"{item_id}-thought",
                "summary": [{"type": "summary_text", "text": reasoning}],
            }
        if text or not message.get("tool_calls"):
            content = [{"type": "output_text", "text": text, "annotations": []}]
            yield {"type": "message", "id": item_id, "role": "assistant", "status": "completed", "content": content}
        for call in message.get("tool_calls") or []:
            function = {"name": call["function"]["name"], "arguments": json.dumps(call["function"]["arguments"])}
            yield {"type": "function_call", "call_id": call["id"]} | function
