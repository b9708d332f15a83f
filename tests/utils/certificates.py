"""Certificates for TLS servers on loopback."""

import os
import ssl
import subprocess

NO_KEY_IDENTIFIERS = ("subjectKeyIdentifier=none", "authorityKeyIdentifier=none")


def create_server_context(directory, alternative_name, extensions=()):
    """Create a CA and a certificate signed by it. Return the server's TLS context and the path of the CA."""
    directory.mkdir()
    _create_certificate(directory, "ca", ["basicConstraints=critical,CA:TRUE", "keyUsage=keyCertSign", *extensions])
    server_extensions = ["basicConstraints=CA:FALSE", f"subjectAltName={alternative_name}", *extensions]
    _create_certificate(directory, "server", server_extensions, "-CA", "ca.crt", "-CAkey", "ca.key")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "server.crt", directory / "server.key")
    return context, directory / "ca.crt"


def _create_certificate(directory, name, extensions, *options):
    command = ["openssl", "req", "-x509", "-days", "1", "-subj", f"/CN={name}", "-out", f"{name}.crt", *options]
    command += ["-config", os.devnull]  # the system's configuration would add key identifiers
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-keyout", f"{name}.key"]
    command += [argument for extension in extensions for argument in ("-addext", extension)]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
