"""Least-loaded routing with group affinity."""

from collections.abc import Sequence

from grpojob.rollout.replica import EngineReplica


def select_replica(
    ready_replicas: Sequence[EngineReplica], preferred: EngineReplica | None, failed_replicas: Sequence[EngineReplica]
) -> EngineReplica:
    """Return the replica for the next attempt of a request.

    `preferred` has the prefix cache of the request's group, and is selected if it is ready and has not failed this
    request. Otherwise the replica with the fewest failures of this request, and then the lowest load, is selected.
    """
    if preferred and preferred in ready_replicas and preferred not in failed_replicas:
        return preferred
    return min(ready_replicas, key=lambda replica: (failed_replicas.count(replica), replica.inflight_count))
