"""The base class of engines that are reached over HTTP."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, override

import aiohttp
import orjson

from grpojob.rollout.engines.base import EngineError, InferenceEngine
from grpojob.utils.http import HttpClient, ServiceError

_MAX_EVENT_BYTES = 1 << 28
_STARTUP_POLL_SECONDS = 0.5
_UNAVAILABLE_STATUSES = (0, 502, 503, 504)  # 0 is a failed connection


class HttpEngine(InferenceEngine):
    """Implements event streams, start-up polling and the weight version check for an inference server."""

    def __init__(self, url: str, bearer_token: str | None) -> None:
        # No proxy: the weight sync group needs a direct route to the server in any case.
        self._client = HttpClient(url, bearer_token, use_proxy=False)
        self._version_label: str | None = None

    @override
    async def close(self) -> None:
        await self._client.close()

    async def _stream_events(self, path: str, body: dict[str, Any]) -> AsyncGenerator[Any]:
        """Yield a request's server-sent events. Closing the generator closes the connection, which aborts it."""
        async with await self._client.send_request(path, body, read_bufsize=_MAX_EVENT_BYTES) as response:
            try:
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        event = orjson.loads(line.removeprefix(b"data: "))
                        if "error" in event:
                            raise EngineError(f"{self._client.name}: {event['error']}")
                        yield event
            except aiohttp.ClientError:
                raise EngineError(f"{self._client.name} closed the connection during a completion") from None

    def _check_version_label(self, reported_label: str | None) -> None:
        """Raise `EngineError` unless the server sampled with the weights of this job's last update."""
        if self._version_label and reported_label != self._version_label:
            raise EngineError(
                f"{self._client.name} reports weight version {reported_label}, expected {self._version_label}: "
                "it has restarted, or another job uses it"
            )

    async def _get_when_available(self, path: str) -> Any:
        """Poll `path` until the server is up, and return the JSON response. The caller enforces the timeout."""
        while True:
            try:
                return await self._client.request_json(path, method="GET")
            except ServiceError as error:
                if error.status not in _UNAVAILABLE_STATUSES:
                    raise
            await asyncio.sleep(_STARTUP_POLL_SECONDS)

    async def _post_ignoring_errors(self, path: str) -> None:
        with suppress(ServiceError):
            # After an unhandled exception uvicorn drops the connection, which would fail the next request on it.
            await self._client.request_json(path, {}, headers={"Connection": "close"})
