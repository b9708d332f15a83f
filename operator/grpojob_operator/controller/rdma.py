"""Detect RDMA settings with which the NCCL weight sync group would hang. No I/O."""

import re

from grpojob_api import topology
from grpojob_api.spec.job import Spec
from grpojob_api.spec.resources import GPU, Resources

# Device plugins choose their own names: rdma/ib, nvidia.com/rdma_shared_a, nvidia.com/roce, vpc.amazonaws.com/efa.
_RDMA_RESOURCE_PATTERN = re.compile(r"rdma|infiniband|mlnx|(?<![a-z])(ib|roce|efa)(?![a-z])", re.IGNORECASE)
_TRANSPORT_VARIABLES = {"NCCL_NET", "NCCL_IB_DISABLE"}


def find_rdma_mismatch(spec: Spec) -> str | None:
    """Return an error message if only one of the trainer and rollout roles has an RDMA device, else None.

    Each NCCL rank selects its network from the devices in its own pod, and ranks on different networks cannot connect.
    A role whose environment selects the network explicitly is exempt.
    """
    pods = [*topology.get_trainer_pods(spec)[:1], *topology.get_rollout_pods(spec)[:1]]
    if len(pods) < 2 or not all(pod.resources.get_count(GPU) for pod in pods):
        return None
    for pod, peer in (pods, reversed(pods)):
        resource_name = _find_rdma_resource(pod.resources)
        variable_names = {variable.get("name") for variable in pod.settings.merge_with(spec.pod).env}
        if (
            resource_name
            and not _find_rdma_resource(peer.resources)
            and _TRANSPORT_VARIABLES.isdisjoint(variable_names)
        ):
            return (
                f"spec.{pod.role}.resources has {resource_name} and spec.{peer.role}.resources has no RDMA device,"
                " so NCCL weight sync would hang; request RDMA for both roles or for neither"
            )
    return None


def _find_rdma_resource(resources: Resources) -> str | None:
    names = resources.requests | resources.limits
    return next((name for name in names if _RDMA_RESOURCE_PATTERN.search(name) and resources.get_count(name)), None)
