"""Starts the Ray head, finds the nodes of pods, and creates and calls actors.

Ray is imported inside functions, because it reads its environment variables on import and many commands never use it.
"""

import asyncio
import logging
import math
import os
import secrets
import signal
import site
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Concatenate, NamedTuple, cast, override

import psutil

from grpojob.distributed.rpc import RpcClient
from grpojob.distributed.threads import set_default_threads as set_default_threads
from grpojob.errors import JobError, get_first_line
from grpojob.utils.network import is_reachable
from grpojob.utils.signals import PROCESS_GROUP_SIGNALS
from grpojob_api.constants import RAY_PORT

# Only trajectories pass through the object store. Ray's default would reserve 30% of the host's memory.
OBJECT_STORE_BYTES = 512 << 20
_LOOPBACK_RAY_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # binds the node to 127.0.0.1, on Linux too
_LOOPBACK_GROUP_ENVIRONMENT = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_POD_RESOURCE_AMOUNT = 0.001  # of the custom resource named after a pod, which all of the pod's actors share
_AUTH_TOKEN = secrets.token_hex(32)  # a constant, because Ray reads the token once per process


class ActorError(Exception):
    """An actor's method raised an unexpected exception. The remote traceback is in `__cause__`."""


class ActorDiedError(JobError):
    """An actor's process has exited or is unavailable."""


@dataclass(frozen=True)
class ResourceRequest:
    """The name and the Ray resources of one actor."""

    name: str
    gpus: float = 0
    pod: str | None = None
    """Restricts the actor to the Ray node that has a custom resource of this name."""
    cpus: float = 0
    memory: float = 0
    """In bytes."""


class RayNode(NamedTuple):
    """A node of the Ray cluster."""

    node_id: str
    address: tuple[str, int]
    """The host and port of its raylet."""


@contextmanager
def start_ray_head(
    requests: Sequence[ResourceRequest],
    head_address: str | None = None,
    *,
    has_trainer_actors: bool = False,
    has_remote_engines: bool = False,
) -> Iterator[None]:
    """Start a new Ray cluster for `requests`, and shut it down on exit. It never attaches to a running cluster.

    Without `head_address`, the cluster is one node that listens only on loopback and requires a token.
    """
    has_local_trainers = has_trainer_actors and not head_address
    if head_address:
        os.environ["RAY_GCS_SERVER_PORT"] = str(RAY_PORT)
    else:
        _configure_single_node(requests)
    if has_local_trainers and not has_remote_engines:
        os.environ.update(_LOOPBACK_GROUP_ENVIRONMENT)
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")  # the escape codes would also reach log files
    # Otherwise any call to Ray after the shutdown starts a second cluster, without `_create_head_home`.
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    import ray

    user_home = str(Path.home())
    with _create_head_home() as head_home:
        os.environ["HOME"] = head_home
        if has_local_trainers:
            # Ray's processes inherit the mask, so after a signal to the process group the trainer can still save.
            signal.pthread_sigmask(signal.SIG_BLOCK, PROCESS_GROUP_SIGNALS)
        try:
            _init_ray(requests, head_address, user_home)
        finally:
            os.environ["HOME"] = user_home
            signal.pthread_sigmask(signal.SIG_UNBLOCK, PROCESS_GROUP_SIGNALS)
        try:
            yield
        finally:
            ray.shutdown()


def _configure_single_node(requests: Sequence[ResourceRequest]) -> None:
    os.environ.update(_LOOPBACK_RAY_ENVIRONMENT, RAY_AUTH_MODE="token")
    os.environ.setdefault("RAY_AUTH_TOKEN", _AUTH_TOKEN)
    if any(request.gpus for request in requests):  # otherwise an actor without a GPU would see all of them
        os.environ["RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"] = "1"
    set_default_threads()


@contextmanager
def _create_head_home() -> Iterator[str]:
    """Yield a temporary HOME directory for the processes of the Ray head.

    Even with usage reports disabled, a head queries the cloud providers' metadata services. No setting prevents that,
    but the presence of `~/ray_bootstrap_config.yaml` does.
    """
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())  # `pip install --user` installs under the real HOME
    with TemporaryDirectory(prefix="grpojob-home-") as home_directory:
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("{}")
        yield home_directory


def _init_ray(requests: Sequence[ResourceRequest], head_address: str | None, user_home: str) -> None:
    import ray

    # Private: `_memory` and `_node_ip_address` are hidden arguments of `init` in ray/_private/worker.py.
    # Contract test: tests/e2e/test_actors.py.
    ray.init(
        "local",
        # Only the CPUs that actors reserve, because Ray starts an idle process for each CPU.
        num_cpus=math.ceil(sum(request.cpus for request in requests)),
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        logging_level=logging.ERROR,
        runtime_env=None if head_address else {"env_vars": {"HOME": user_home}},
        _memory=psutil.virtual_memory().total,
        _node_ip_address=head_address,
    )


async def wait_for_nodes(requests: Sequence[ResourceRequest]) -> None:
    """Wait until the pod of every request has joined the cluster.

    There is no timeout: a pod may be pending for hours, and the operator reports the reason in the job's status.
    """
    import ray

    pod_names = {request.pod for request in requests if request.pod}
    while pod_names - ray.cluster_resources().keys():
        await asyncio.sleep(0.2)


async def wait_for_pod_node(pod: str) -> RayNode:
    """Return the reachable Ray node of `pod`. Ray lists a lost node as alive for up to a minute."""
    import ray

    while True:
        for node in ray.nodes():
            address = node["NodeManagerAddress"], node["NodeManagerPort"]
            if node["Alive"] and pod in node["Resources"] and await is_reachable(*address):
                return RayNode(node["NodeID"], address)
        await asyncio.sleep(0.5)


class ActorClient[Worker](RpcClient[Worker]):
    """Creates a Ray actor that hosts `worker_class(*args)`, and calls its methods.

    A call raises the worker's own `JobError`, `ActorError` for any other exception of the method, and `ActorDiedError`
    if the actor is dead. Calls are never retried.
    """

    def __init__(
        self,
        request: ResourceRequest,
        worker_class: type[Worker],
        *args: Any,
        restart_on_failure: bool = False,
        node: RayNode | None = None,
    ) -> None:
        """Create the actor, on `node` if given. With `restart_on_failure`, Ray recreates it whenever it dies."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

        self._name = request.name
        pod_resources = {request.pod: _POD_RESOURCE_AMOUNT} if request.pod else {}
        options: dict[str, Any] = {
            "num_cpus": request.cpus,
            "num_gpus": request.gpus,
            "memory": request.memory or None,
            "resources": pod_resources,
            "max_concurrency": 1_000_000,  # the workers limit their own concurrency
        }
        if node:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node.node_id, soft=False)
        if restart_on_failure:
            options["max_restarts"] = -1
            # A placement group keeps the resources reserved while the actor restarts.
            resources = {"CPU": request.cpus, "GPU": request.gpus, "memory": request.memory} | pod_resources
            if bundle := {name: amount for name, amount in resources.items() if amount}:
                options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(ray.util.placement_group([bundle]))
        self.handle: Any = ray.remote(worker_class).options(**options).remote(*args)

    @override
    async def call[**P, Result](
        self, method: Callable[Concatenate[Worker, P], Awaitable[Result]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Result:
        import ray
        from ray.exceptions import RayError, RayTaskError

        result_ref = getattr(self.handle, method.__name__).remote(*args, **kwargs)
        try:
            return cast(Result, await result_ref)
        except asyncio.CancelledError:
            if ray.is_initialized():  # an asyncio task can outlive the cluster, if another's failure ended the job
                ray.cancel(result_ref)
            raise
        except RayTaskError as error:
            if isinstance(error.cause, JobError):
                raise error.cause from None
            raise ActorError(f"{self._name}: {_format_exception(error.cause)}") from error
        except RayError as error:  # not only RayActorError: Ray's memory monitor raises OutOfMemoryError
            if getattr(error, "actor_init_failed", False):  # the message is the constructor's traceback
                last_line = str(error).strip().rpartition("\n")[2]
                raise JobError(f"{self._name} did not start: {last_line}") from None
            raise ActorDiedError(f"{self._name} died: {get_first_line(error)}") from None

    def call_nowait[**P](
        self, method: Callable[Concatenate[Worker, P], Awaitable[None]], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Start a method of the worker, and ignore its completion and its errors."""
        getattr(self.handle, method.__name__).remote(*args, **kwargs)

    @override
    def share_argument[T](self, value: T) -> T:
        import ray

        return cast(T, ray.put(value))  # Ray resolves an object reference that is a top-level argument

    def kill(self) -> None:
        """Kill the actor's process permanently."""
        import ray

        ray.kill(self.handle)


def _format_exception(error: BaseException) -> str:
    """Return the type and the complete message on one line, since callers report only an error's first line."""
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")
