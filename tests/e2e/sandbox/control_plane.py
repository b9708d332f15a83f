"""Issue the certificates, and start etcd, the API server, the controller manager and the scheduler."""

from tests.e2e.sandbox.layout import (
    API_SERVER_URL,
    API_SERVICE_IP,
    NODE_IP,
    NODE_NAME,
    SERVICE_CIDR,
    run_command,
    start_daemon,
    wait_until_command_succeeds,
    write_json,
)

_ETCD_URL = "http://127.0.0.1:2379"
_CERTIFICATE_SUBJECTS = {
    "apiserver": "/CN=kube-apiserver",
    "admin": "/O=system:masters/CN=admin",
    "controllers": "/CN=system:kube-controller-manager",
    "scheduler": "/CN=system:kube-scheduler",
    "proxy": "/CN=system:kube-proxy",
    "kubelet": f"/O=system:nodes/CN=system:node:{NODE_NAME}",
}


def start_control_plane(pki_directory):
    _issue_credentials(pki_directory)
    start_daemon("etcd", data_dir="/run/etcd", listen_client_urls=_ETCD_URL, advertise_client_urls=_ETCD_URL)
    start_daemon(
        "kube-apiserver",
        restart_on_exit=True,
        etcd_servers=_ETCD_URL,
        bind_address=NODE_IP,
        advertise_address=NODE_IP,
        service_cluster_ip_range=SERVICE_CIDR,
        authorization_mode="Node,RBAC",
        enable_admission_plugins="NodeRestriction,OwnerReferencesPermissionEnforcement",
        feature_gates="MutatingAdmissionPolicy=true",
        runtime_config="admissionregistration.k8s.io/v1beta1=true",
        client_ca_file=pki_directory / "ca.crt",
        tls_cert_file=pki_directory / "apiserver.crt",
        tls_private_key_file=pki_directory / "apiserver.key",
        service_account_issuer="https://kubernetes.default.svc",
        service_account_key_file=pki_directory / "tokens.key",
        service_account_signing_key_file=pki_directory / "tokens.key",
        kubelet_certificate_authority=pki_directory / "ca.crt",
        kubelet_client_certificate=pki_directory / "admin.crt",
        kubelet_client_key=pki_directory / "admin.key",
        kubelet_preferred_address_types="InternalIP",
    )
    wait_until_command_succeeds("the API server", "kubectl", "get", "--raw=/readyz", "--request-timeout=2s")
    start_daemon(
        "kube-controller-manager",
        kubeconfig=pki_directory / "controllers.conf",
        leader_elect="false",
        secure_port=0,
        use_service_account_credentials="true",
        service_account_private_key_file=pki_directory / "tokens.key",
        root_ca_file=pki_directory / "ca.crt",
        flex_volume_plugin_dir="/run/flex",
        kube_api_qps=200,
        pvclaimbinder_sync_period="1s",
    )
    start_daemon("kube-scheduler", kubeconfig=pki_directory / "scheduler.conf", leader_elect="false", secure_port=0)


def _issue_credentials(pki_directory):
    pki_directory.mkdir()
    run_command("openssl", "ecparam", "-genkey", "-name", "prime256v1", "-noout", "-out", pki_directory / "tokens.key")
    _create_certificate(pki_directory, "ca", "/CN=sandbox", "-addext", "keyUsage=keyCertSign,digitalSignature")
    extensions = [
        "basicConstraints=CA:FALSE",
        "extendedKeyUsage=serverAuth,clientAuth",
        f"subjectAltName=IP:{NODE_IP},IP:{API_SERVICE_IP},DNS:kubernetes.default.svc",
    ]
    signing_options = [
        "-CA",
        pki_directory / "ca.crt",
        "-CAkey",
        pki_directory / "ca.key",
        *(argument for extension in extensions for argument in ("-addext", extension)),
    ]
    for name, subject in _CERTIFICATE_SUBJECTS.items():
        _create_certificate(pki_directory, name, subject, *signing_options)
        user = {"client-certificate": pki_directory / f"{name}.crt", "client-key": pki_directory / f"{name}.key"}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [
                {
                    "name": NODE_NAME,
                    "cluster": {"server": API_SERVER_URL, "certificate-authority": pki_directory / "ca.crt"},
                }
            ],
            "users": [{"name": name, "user": user}],
            "contexts": [{"name": NODE_NAME, "context": {"cluster": NODE_NAME, "user": name}}],
            "current-context": NODE_NAME,
        }
        write_json(pki_directory / f"{name}.conf", kubeconfig)


def _create_certificate(pki_directory, name, subject, *options):
    key_options = [
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-noenc",
        "-keyout",
        pki_directory / f"{name}.key",
    ]
    run_command(
        "openssl",
        "req",
        "-x509",
        "-days",
        "1",
        "-subj",
        subject,
        "-out",
        pki_directory / f"{name}.crt",
        *key_options,
        *options,
    )
