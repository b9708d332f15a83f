"""URL and `llm` judgers behind a forward proxy on loopback. Only the proxy can resolve `judge.test`."""

import asyncio
import base64
import os
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from grpojob.utils.http import HttpClient, ServiceError, get_proxy_url
from tests.utils.certificates import create_server_context
from tests.utils.judgers import get_outcomes, make_judger_spec, make_reward_input, score_group, start_reward_manager

PROXY_AUTHORIZATION = "Basic " + base64.b64encode(b"user:password").decode()


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


async def copy_stream(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
    writer.close()


@asynccontextmanager
async def serve_proxy(upstream_port, request_heads):
    """Yield the address of a proxy that requires a password and forwards every connection to `upstream_port`."""

    async def handle_connection(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        request_heads.append(head.decode())
        if f"Proxy-Authorization: {PROXY_AUTHORIZATION}" not in head.decode():
            writer.write(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
            writer.close()
            return
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", upstream_port)
        if head.startswith(b"CONNECT"):
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            upstream_writer.write(head)
        await asyncio.gather(copy_stream(reader, upstream_writer), copy_stream(upstream_reader, writer))

    async with await asyncio.start_server(handle_connection, "127.0.0.1") as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


@asynccontextmanager
async def serve_judge(authorizations, ssl_context=None):
    async def handle_request(request):
        authorizations.append(request.headers.get("Authorization"))
        return web.json_response({"score": 1, "choices": [{"message": {"content": "Score: 10"}}]})

    application = web.Application()
    application.router.add_post("/{path:.*}", handle_request)
    server = Server(application, host="127.0.0.1")
    await server.start_server(ssl=ssl_context)
    try:
        yield server.port
    finally:
        await server.close()


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_url_and_llm_judgers_use_the_proxy_and_no_netrc(scheme, monkeypatch, tmp_path):
    server_context, ca_path = create_server_context(tmp_path / "pki", "DNS:judge.test")
    (tmp_path / "netrc").write_text("default login netrc-user password netrc-password\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_path))
    monkeypatch.setenv("JUDGE_TOKEN", "s3cret")
    url = f"{scheme}://judge.test/v1"
    request_heads = []
    authorizations = []
    judgers = [
        make_judger_spec(url, handler_extras={"token": {"env": "JUDGE_TOKEN"}}),
        make_judger_spec("llm", "llm", options={"url": url, "model": "judge", "rubric": "Any."}),
    ]

    async def score_response():
        async with (
            serve_judge(authorizations, server_context if scheme == "https" else None) as port,
            serve_proxy(port, request_heads) as proxy_address,
        ):
            monkeypatch.setenv(f"{scheme.upper()}_PROXY", f"http://user:password@{proxy_address}")
            async with start_reward_manager(judgers) as manager:
                return await score_group(manager, [make_reward_input("response")])

    assert get_outcomes(asyncio.run(score_response())) == [("ok", 2)]
    assert set(authorizations) == {"Bearer s3cret", None} and len(request_heads) == 2
    if scheme == "https":
        assert all(head.startswith("CONNECT judge.test:443 ") and "s3cret" not in head for head in request_heads)


def test_proxy_rejection_is_reported_once_without_credentials(monkeypatch):
    request_heads = []

    async def send_request():
        async with serve_proxy(0, request_heads) as proxy_address:
            monkeypatch.setenv("HTTPS_PROXY", f"http://user:wrong@{proxy_address}")
            client = HttpClient("https://judge.test", "s3cret")
            try:
                await client.request_json_with_retries()
            finally:
                await client.close()

    with pytest.raises(ServiceError, match=r"^cannot reach https://judge\.test: the proxy answered 407$"):
        asyncio.run(send_request())
    assert len(request_heads) == 1 and "s3cret" not in request_heads[0]


@pytest.mark.parametrize(
    ("url", "no_proxy", "is_proxied"),
    [
        ("http://judge.test", "", True),
        ("https://judge.test", "", False),
        ("http://127.0.0.1:30000", "", False),
        ("http://localhost:30000", "", False),
        ("http://[::1]:30000", "", False),
        ("http://judge.team.svc:8000/score", "other.test, .svc", False),
        ("http://judge.test", "*", False),
        ("http://judge.test", "udge.test", True),
        ("http://192.0.2.7:8000", "192.0.2.0/24", False),
        ("http://198.51.100.7:8000", "192.0.2.0/24", True),
    ],
)
def test_proxy_selection(url, no_proxy, is_proxied, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert get_proxy_url(url) == ("http://proxy.test:3128" if is_proxied else None)
