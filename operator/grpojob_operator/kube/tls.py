"""Connect to API servers whose certificates do not follow the RFC 5280 profile.

Since Python 3.13, default TLS contexts set `VERIFY_X509_STRICT`, which rejects a certificate without a key identifier.
Many clusters have such certificates, and kubectl accepts them. The chain, expiry and host name are still verified.
"""

import ssl
from typing import override

import kopf
from kubernetes import client
from urllib3.util import create_urllib3_context


class NonStrictConnectionInfo(kopf.ConnectionInfo):
    """Credentials for kopf's watch connections."""

    @override
    def as_ssl_context(self) -> ssl.SSLContext:
        return _disable_strict_profile(super().as_ssl_context())


def create_api_client(configuration: client.Configuration) -> client.ApiClient:
    """Return a client that loads the certificates of `configuration` into a non-strict TLS context."""
    api_client = client.ApiClient(configuration)
    verify_mode = ssl.CERT_REQUIRED if configuration.verify_ssl else ssl.CERT_NONE
    context = _disable_strict_profile(create_urllib3_context(cert_reqs=verify_mode))
    if not configuration.ssl_ca_cert:
        context.load_default_certs()  # urllib3 does this only for a context that it creates
    api_client.rest_client.pool_manager.connection_pool_kw["ssl_context"] = context
    return api_client


def _disable_strict_profile(context: ssl.SSLContext) -> ssl.SSLContext:
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
