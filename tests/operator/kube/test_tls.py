"""Both of the operator's API clients against a TLS server whose certificates have no key identifiers."""

import asyncio
import logging
import ssl

import aiohttp
import kopf
import pytest
import urllib3
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from kubernetes import client, config

from grpojob_operator.handlers import load_credentials
from grpojob_operator.health import HealthMonitor
from grpojob_operator.kube.client import KubeClient
from tests.utils.certificates import NO_KEY_IDENTIFIERS, create_server_context


async def request_with_kubernetes_client():
    return await asyncio.to_thread(lambda: KubeClient(1, HealthMonitor()).get_job("team", "job").body)


async def request_with_kopf_credentials():
    credentials = load_credentials(settings=kopf.OperatorSettings(), logger=logging.getLogger())
    async with (
        aiohttp.ClientSession() as session,
        session.get(credentials.server, ssl=credentials.as_ssl_context()) as response,
    ):
        return await response.json()


@pytest.fixture(params=[request_with_kubernetes_client, request_with_kopf_credentials])
def send_request(request, monkeypatch):
    async def handle_request(_):
        return web.json_response({"kind": "GRPOJob"})

    async def serve_and_request(server_context, ca_path):
        application = web.Application()
        application.router.add_get("/{path:.*}", handle_request)
        server = Server(application, host="127.0.0.1")
        await server.start_server(ssl=server_context)
        cluster = {"server": str(server.make_url("")), "certificate-authority": str(ca_path)}
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
            "current-context": "test",
        }
        monkeypatch.setattr(config, "load_kube_config", lambda: config.load_kube_config_from_dict(kubeconfig))
        try:
            return await request.param()
        finally:
            await server.close()

    # The credentials of a cluster that runs these tests must not be used.
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(kopf, "login_with_service_account", lambda **_: None)
    monkeypatch.setattr(client.Configuration, "_default", None)
    return lambda *arguments: asyncio.run(serve_and_request(*arguments))


def test_certificate_without_key_identifiers_is_accepted(send_request, tmp_path):
    server_context, ca_path = create_server_context(tmp_path / "pki", "IP:127.0.0.1", NO_KEY_IDENTIFIERS)
    assert send_request(server_context, ca_path) == {"kind": "GRPOJob"}


@pytest.mark.parametrize(("fault", "message"), [("host", "mismatch"), ("ca", "signature failure|local issuer")])
def test_wrong_host_or_ca_is_rejected(send_request, tmp_path, fault, message):
    name = "DNS:other.test" if fault == "host" else "IP:127.0.0.1"
    server_context, ca_path = create_server_context(tmp_path / "pki", name, NO_KEY_IDENTIFIERS)
    if fault == "ca":
        _, ca_path = create_server_context(tmp_path / "other", name, NO_KEY_IDENTIFIERS)
    with pytest.raises((ssl.SSLError, urllib3.exceptions.MaxRetryError), match=message):
        send_request(server_context, ca_path)
