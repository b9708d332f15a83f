"""A single-node Kubernetes cluster in its own Linux namespaces, with no external network and no registry.

Its pods run this checkout: every container mounts the host's /usr, Python and the source, read-only.
`python -m tests.e2e.sandbox COMMAND` runs a command against a new cluster, for debugging.
"""
