"""The client of a NeMo Gym resources server."""

import asyncio
from typing import Any
from urllib.parse import quote

from grpojob.process_pool.limits import sanitize_tool_text
from grpojob.process_pool.types import Call, CallFailure
from grpojob.types import Episode
from grpojob.utils.http import HttpClient, ServiceError, build_cookie_header


class GymSession:
    """One episode's session. Its cookies are kept in `episode.state`, where the `nemo_gym` judger reads them."""

    def __init__(self, client: HttpClient, episode: Episode) -> None:
        self._client = client
        self._episode = episode

    async def seed_session(self, row: dict[str, Any], timeout_seconds: float) -> None:
        """Start the session for `row`. Raise ServiceError if the request fails or times out."""
        self._episode.state["nemo_gym"] = {"url": self._client.url, "cookies": {}}
        try:
            async with asyncio.timeout(timeout_seconds):
                await self._post_json("seed_session", row)
        except TimeoutError:
            raise ServiceError(
                f"{self._client.name}/seed_session did not respond within {timeout_seconds:g} s"
            ) from None

    async def call_tool(self, name: str, arguments: dict[str, Any], timeout_seconds: float) -> str | CallFailure:
        """Return the tool's response, or a failure for a timeout or an HTTP error status.

        Raise ServiceError if the server is unreachable, which is an infrastructure failure and not the model's.
        """
        try:
            async with asyncio.timeout(timeout_seconds):
                return sanitize_tool_text(await self._post_json(name, arguments))
        except TimeoutError:
            return CallFailure.from_timeout(Call(name, timeout_seconds), killed=False)
        except ServiceError as error:
            if not error.status:
                raise
            return CallFailure(str(error).removeprefix(f"{self._client.name}/"))

    async def _post_json(self, name: str, body: dict[str, Any]) -> str:
        cookies = self._episode.state["nemo_gym"]["cookies"]
        response = await self._client.send_request(
            f"/{quote(name, safe='')}", body, headers=build_cookie_header(cookies)
        )
        cookies |= {key: morsel.coded_value for key, morsel in response.cookies.items()}
        return (await self._client.read_body(response)).decode(errors="replace")
