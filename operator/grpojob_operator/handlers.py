"""The kopf handlers and the operator's entry point. A watch event only enqueues a reconcile of its job."""

import asyncio
import logging
import os
from typing import Any, cast

import kopf
from prometheus_client import start_http_server

from grpojob_api.constants import GROUP, KIND, PLURAL, VERSION
from grpojob_api.status import Status
from grpojob_operator.controller.reconciler import Reconciler
from grpojob_operator.controller.workqueue import JobKey, WorkQueue
from grpojob_operator.health import HealthMonitor
from grpojob_operator.kube.client import KubeClient
from grpojob_operator.kube.job import JOB_LABEL, Job
from grpojob_operator.kube.pod import Pod
from grpojob_operator.kube.tls import NonStrictConnectionInfo
from grpojob_operator.metrics import OperatorMetrics

logger = logging.getLogger(__name__)
_RECONCILE_THREAD_COUNT = 16
_RESYNC_INTERVAL_SECONDS = 120


@kopf.on.startup()
async def configure_watches(settings: kopf.OperatorSettings, memo: kopf.Memo, **_: Any) -> None:
    """Restrict kopf to watching jobs and their pods, and start the periodic resync."""
    settings.posting.enabled = False
    settings.scanning.disabled = True  # Scanning needs permission to watch every CRD and namespace.
    # These timeouts replace a watch whose connection was dropped without notice.
    settings.watching.server_timeout = 240
    settings.watching.client_timeout = 300
    # Filter in the API server. The `labels` filter of a handler runs in this process.
    settings.watching.label_selectors["", "v1", "pods"] = JOB_LABEL
    memo.resync_task = asyncio.create_task(_resync_jobs(memo))


@kopf.on.login()
def load_credentials(**context: Any) -> kopf.ConnectionInfo | None:
    """Return the credentials of the pod's service account, or else those of the kubeconfig."""
    credentials = kopf.login_with_service_account(**context) or kopf.login_via_client(**context)
    return NonStrictConnectionInfo(**vars(credentials)) if credentials else None


@kopf.on.event(GROUP, VERSION, PLURAL)
async def handle_job_event(event: Any, memo: kopf.Memo, **_: Any) -> None:
    """Enqueue the job, and update its metrics."""
    job = Job(event["object"])
    key = (job.namespace, job.name)
    memo.health.record_event(KIND)
    memo.queue.enqueue_key(key)
    memo.metrics.job_statuses[key] = job.status
    if event["type"] == "DELETED":
        del memo.metrics.job_statuses[key]


@kopf.on.event("", "v1", "pods", labels={JOB_LABEL: kopf.PRESENT})
async def handle_pod_event(event: Any, body: kopf.Body, memo: kopf.Memo, **_: Any) -> None:
    """Record the pod's state, and enqueue its job."""
    memo.health.record_event("Pod")
    memo.reconciler.record_pod_event(Pod(event["object"]))
    memo.queue.enqueue_key((body.meta.namespace, body.meta.labels[JOB_LABEL]))


@kopf.on.probe(errors=kopf.ErrorsMode.PERMANENT)
async def check_liveness(memo: kopf.Memo, **_: Any) -> None:
    """Fail the liveness probe if the health monitor reports a failure."""
    if failure_reason := memo.health.get_failure_reason():
        raise kopf.PermanentError(failure_reason)


@kopf.on.cleanup()
async def stop_tasks(memo: kopf.Memo, **_: Any) -> None:
    """Cancel the resync and all scheduled reconciles."""
    memo.resync_task.cancel()
    await memo.queue.close()


async def _resync_jobs(memo: kopf.Memo) -> None:
    """Enqueue every job periodically. kopf does not report deletions that happen while a watch reconnects."""
    while True:
        await asyncio.sleep(_RESYNC_INTERVAL_SECONDS)
        try:
            job_statuses = await asyncio.to_thread(memo.list_job_statuses)
        except Exception as error:
            logger.warning("cannot list the jobs: %s", error)
            continue
        memo.metrics.job_statuses = job_statuses
        for key in job_statuses:
            memo.queue.enqueue_key(key)


def run_operator(
    *, worker_image: str, namespace: str | None, health_port: int | None, metrics_port: int | None, backoff_seconds: int
) -> None:
    """Reconcile the jobs in `namespace`, or in all namespaces if it is None, until the process is stopped."""
    kopf.configure()
    for logger_name in ("aiohttp.access", "kopf.objects", "kopf.activities.probe"):  # They log every probe and event.
        logging.getLogger(logger_name).setLevel(logging.WARNING)
    health = HealthMonitor()
    metrics = OperatorMetrics()
    client = KubeClient(_RECONCILE_THREAD_COUNT, health)
    reconciler = Reconciler(client, worker_image, backoff_seconds)

    def reconcile_job(job_namespace: str, job_name: str) -> float | None:
        with health.track_reconcile(), metrics.reconcile_seconds.time(), metrics.reconcile_errors.count_exceptions():
            return reconciler.reconcile_job(job_namespace, job_name)

    def list_job_statuses() -> dict[JobKey, Status]:
        return {(job.namespace, job.name): job.status for job in client.list_jobs(namespace)}

    # The kubelet and Prometheus connect to the pod's primary address, so listen on its address family.
    is_ipv6 = ":" in os.environ.get("POD_IP", "")
    bind_address = "::" if is_ipv6 else "0.0.0.0"
    url_host = f"[{bind_address}]" if is_ipv6 else bind_address
    if metrics_port:
        start_http_server(metrics_port, bind_address, registry=metrics.registry)
    kopf.run(
        standalone=True,
        # By default kopf looks up the user name, and a container's uid may have none.
        identity=cast(Any, "grpojob-operator"),
        clusterwide=not namespace,
        namespaces=[namespace] if namespace else [],
        liveness_endpoint=f"http://{url_host}:{health_port}/healthz" if health_port else None,
        memo=kopf.Memo(
            queue=WorkQueue(reconcile_job, _RECONCILE_THREAD_COUNT),
            list_job_statuses=list_job_statuses,
            health=health,
            metrics=metrics,
            reconciler=reconciler,
        ),
    )
