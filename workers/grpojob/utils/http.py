"""An HTTP client for the services that a manifest names: judges, NeMo Gym servers and inference engines."""

import asyncio
import ipaddress
import os
import random
import socket
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import aiohttp
import orjson

from grpojob.errors import UserError
from grpojob.utils.redaction import redact_secrets
from grpojob_api.spec.fields import BearerToken

MAX_ATTEMPTS = 6
MAX_BODY_BYTES = 64 << 20
_FIRST_BACKOFF_SECONDS = 0.25
_RETRYABLE_STATUSES = {408, 429, 500, 502, 503, 504}
_MAX_QUOTED_CHARACTERS = 300
# An unreachable peer is detected after 5 + 2 * 5 s. Platforms differ in which options they have.
_KEEPALIVE_OPTIONS = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}
_LOOPBACK_HOSTS = "localhost,127.0.0.0/8,::1"


class ServiceError(Exception):
    """An HTTP request failed. `status` is 0 if no complete response arrived, and `retry_after` is the raw header."""

    def __init__(self, message: str, status: int = 0, retry_after: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


def read_bearer_token(token: BearerToken | None) -> str | None:
    """Return the value of the environment variable that `token` names. Raise UserError if it is unset or empty."""
    if not token:
        return None
    if not (value := os.environ.get(token.env, "").strip()):
        raise UserError(f"token.env: the environment variable {token.env} is unset or empty; set it to the token")
    return value


def get_proxy_url(url: str) -> str | None:
    """Return the proxy for `url` from HTTP_PROXY or HTTPS_PROXY, or None for a loopback host or one in NO_PROXY.

    aiohttp's `trust_env` is not used, because it also sends credentials from ~/.netrc.
    """
    proxies = getproxies_environment()
    parts = urlsplit(url)
    proxy_url = proxies.get(parts.scheme)
    if not proxy_url or any(_matches_host(parts, hosts) for hosts in (_LOOPBACK_HOSTS, proxies.get("no", ""))):
        return None
    return proxy_url if "://" in proxy_url else f"http://{proxy_url}"


def _matches_host(url: SplitResult, hosts: str) -> bool:
    """Return whether `hosts`, a list in NO_PROXY syntax, contains the host of `url` by name, address or CIDR range."""
    for entry in hosts.split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(url.hostname or "") in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return proxy_bypass_environment(url.netloc, {"no": hosts})


def _create_keepalive_socket(address_info: aiohttp.AddrInfoType) -> socket.socket:
    client_socket = socket.socket(*address_info[:3])
    client_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE_OPTIONS.items():
        if hasattr(socket, name):
            client_socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return client_socket


class HttpClient:
    """A connection pool for one base URL. Every failed request raises ServiceError, with credentials redacted.

    The caller sets the request timeout and limits concurrency. Redirects are not followed, and cookies are not stored.
    """

    def __init__(self, url: str, bearer: str | None = None, *, use_proxy: bool = True) -> None:
        self.url = url
        self._bearer = bearer
        self._proxy_url = get_proxy_url(url) if use_proxy else None
        self.name = redact_secrets(url.partition("?")[0])  # for messages; the query may contain an API key
        self._session: aiohttp.ClientSession | None = None

    async def send_request(
        self, path: str = "", body: Any = None, *, method: str = "POST", **options: Any
    ) -> aiohttp.ClientResponse:
        """Send `body` as JSON, and return the 2xx response unread. The caller must read or release it."""
        self._session = self._session or aiohttp.ClientSession(
            # Shorter than uvicorn's 5 s, so that a connection is never reused just as the server closes it.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3, socket_factory=_create_keepalive_socket),
            timeout=aiohttp.ClientTimeout(sock_connect=30),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=self._proxy_url,
        )
        # Not session headers: aiohttp also sends those to the proxy, unencrypted.
        authorization = {"Authorization": f"Bearer {self._bearer}"} if self._bearer else {}
        options["headers"] = {"Content-Type": "application/json"} | authorization | options.get("headers", {})
        data = None if body is None else orjson.dumps(body, default=str, option=orjson.OPT_NON_STR_KEYS)
        url = self.url.rstrip("/") + path if path else self.url
        try:
            response = await self._session.request(method, url, data=data, allow_redirects=False, **options)
            if response.status >= 300:
                async with response:
                    excerpt = self._format_excerpt(await response.content.read(MAX_BODY_BYTES))
                message = f"{self.name}{path} answered {response.status}: {excerpt}"
                raise ServiceError(message, response.status, response.headers.get("Retry-After", ""))
        except aiohttp.ClientHttpProxyError as error:
            message = f"cannot reach {self.name}{path}: the proxy answered {error.status}"
            raise ServiceError(message, error.status) from None
        except aiohttp.ClientError as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            route = " through the proxy" if self._proxy_url else ""
            raise ServiceError(f"cannot reach {self.name}{path}{route}: {cause}") from None
        return response

    async def read_body(self, response: aiohttp.ClientResponse) -> bytes:
        """Return the body of `response`, of at most MAX_BODY_BYTES, and release its connection."""
        body = bytearray()
        async with response:
            try:
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > MAX_BODY_BYTES:
                        raise ServiceError(f"{self.name} sent over {MAX_BODY_BYTES >> 20} MiB", response.status)
            except aiohttp.ClientError:
                raise ServiceError(f"{self.name} closed the connection before the end of its response") from None
        return bytes(body)

    async def request_json(self, path: str = "", body: Any = None, **options: Any) -> Any:
        """Send one request, and return its decoded JSON body. An empty body is None."""
        content = await self.read_body(await self.send_request(path, body, **options))
        try:
            return orjson.loads(content or b"null")
        except ValueError:
            raise ServiceError(
                f"{self.name}{path} returned a body that is not JSON: {self._format_excerpt(content)}", 200
            ) from None

    async def request_json_with_retries(self, path: str = "", body: Any = None, **options: Any) -> Any:
        """Call `request_json` up to MAX_ATTEMPTS times while it fails transiently. The request must be idempotent.

        The backoff is exponential with jitter, and at least `Retry-After`.
        """
        for attempt in range(MAX_ATTEMPTS - 1):
            try:
                return await self.request_json(path, body, **options)
            except ServiceError as error:
                if error.status and error.status not in _RETRYABLE_STATUSES:
                    raise
                backoff_seconds = _FIRST_BACKOFF_SECONDS * 2**attempt * random.uniform(0.5, 1)
                # Sleeping in this block makes `error` the `__context__` of a timeout during the backoff, by which
                # `is_service_outage` recognizes it. tenacity, stamina and aiohttp-retry sleep outside of it.
                await asyncio.sleep(max(_parse_retry_after(error.retry_after), backoff_seconds))
        return await self.request_json(path, body, **options)

    async def close(self) -> None:
        """Close the pooled connections."""
        if self._session:
            await self._session.close()

    def _format_excerpt(self, content: bytes) -> str:
        """Return the redacted start of a body. Some services echo a token that they reject."""
        masked = content.replace(self._bearer.encode(), b"[token]") if self._bearer else content
        # Redact more text than is kept, so that truncation cannot leave the prefix of a credential.
        text = redact_secrets(masked[: 20 * _MAX_QUOTED_CHARACTERS].decode(errors="replace"))
        return " ".join(text[:_MAX_QUOTED_CHARACTERS].split())


def _parse_retry_after(retry_after: str) -> float:
    from urllib3.exceptions import InvalidHeader
    from urllib3.util import Retry

    try:
        return Retry().parse_retry_after(retry_after)
    except InvalidHeader:
        return 0


def build_cookie_header(cookies: dict[str, str]) -> dict[str, str]:
    """Return the Cookie header for `cookies`, with the values exactly as the server encoded them."""
    return {"Cookie": "; ".join(f"{name}={value}" for name, value in cookies.items())} if cookies else {}
