#!/usr/bin/env bash
# Install Kubernetes, a container runtime, Helm, Prometheus and Grafana's types in the directory $1.
# Only Chromium is installed system-wide.
set -euo pipefail
tools=$(realpath --canonicalize-missing "$1")

exit_with_error() {
  echo "make e2e cannot run: $1" >&2
  exit 1
}

((EUID == 0)) || exit_with_error "it needs root, to start a kubelet and to create network namespaces"
command -v micromamba >/dev/null || exit_with_error "it needs micromamba, to install Kubernetes from conda-forge"
command -v apt-get >/dev/null || exit_with_error "it needs apt-get, to download containerd"
command -v npm >/dev/null || exit_with_error "it needs npm, to check the dashboards"

rm -rf "$tools"
# Debian's Prometheus is built without Kubernetes service discovery.
micromamba create --yes --quiet --prefix "$tools" --channel conda-forge \
  kubernetes-{server,node,client}=1.34.3 kubernetes-helm=4.2.0 etcd=3.4.16 coredns=1.8.4 prometheus=2.34.0 buildah=1.43.0
# For the operator image's base, as there is no registry to pull one from.
micromamba create --yes --quiet --prefix "$tools/base/opt/python" --channel conda-forge "python=$(<.python-version)" pip

archives=$(mktemp -d)
trap 'rm -rf "$archives"' EXIT
mkdir "$archives/partial"
apt-get update -qq
apt-get install -qq --reinstall --download-only --no-install-recommends -o "Dir::Cache::archives=$archives" \
  containerd runc containernetworking-plugins nftables catatonit prometheus
for archive in "$archives"/*.deb; do dpkg --extract "$archive" "$tools/debian"; done

ln -sf "$tools"/debian/usr/bin/{containerd,containerd-shim-runc-v2,ctr,catatonit,promtool} "$tools/debian/usr/sbin/runc" "$tools/bin/"
cat >"$tools/bin/nft" <<WRAPPER
#!/bin/sh
LD_LIBRARY_PATH="$tools/debian/usr/lib/$(uname -m)-linux-gnu" exec "$tools/debian/usr/sbin/nft" "\$@"
WRAPPER
chmod +x "$tools/bin/nft"

npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$tools/grafana" @grafana/schema@13.2.3 typescript@7
command -v chromium >/dev/null || apt-get install -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null
