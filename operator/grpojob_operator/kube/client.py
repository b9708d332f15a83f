"""The operator's I/O: requests to the API server and to the head pods."""

import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import urllib3
from kubernetes import client, config
from kubernetes.dynamic import DynamicClient
from kubernetes.dynamic.exceptions import ConflictError, DynamicApiError, ForbiddenError, NotFoundError
from pydantic import ValidationError

from grpojob_api.constants import API_VERSION, KIND, METRICS_PORT, REPORT_PATH
from grpojob_api.status import HeadReport, Status
from grpojob_operator.health import HealthMonitor
from grpojob_operator.kube.job import UID_LABEL, Job, KubeObject
from grpojob_operator.kube.pod import SIDECAR_DEADLINE_SECONDS, Pod
from grpojob_operator.kube.tls import create_api_client

logger = logging.getLogger(__name__)
_API_TIMEOUT_SECONDS = 30
_HEAD_TIMEOUT_SECONDS = 2
_MAX_REPORT_BYTES = 1 << 16
_PAGE_SIZE = 200
_IRREGULAR_PLURALS = {"NetworkPolicy": "networkpolicies"}


class StatusConflictError(Exception):
    """The job was changed or deleted after it was read, so its status was not written."""


class CreateRejectedError(Exception):
    """The API server rejected the creation or modification of an object, for example because of a quota."""


class KubeClient:
    """A blocking client that the reconcile threads share.

    Every request has a timeout. Transient API errors propagate as `DynamicApiError`, and the work queue retries them.
    """

    def __init__(self, connection_count: int, health: HealthMonitor) -> None:
        self._health = health
        self._pruned_fields: set[str] = set()
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config()
        else:
            config.load_kube_config()
        configuration = client.Configuration.get_default_copy()
        configuration.connection_pool_maxsize = connection_count
        # Discovery is disabled, because this module builds every request path itself.
        self._api = DynamicClient(create_api_client(configuration), discoverer=lambda *_: None)
        self._head_connections = urllib3.PoolManager(connection_count, timeout=_HEAD_TIMEOUT_SECONDS, retries=False)

    def get_job(self, namespace: str, name: str) -> Job | None:
        """Return the job, or None if it does not exist."""
        with suppress(NotFoundError):
            return Job(self._send_request("GET", _build_path(API_VERSION, KIND, namespace, name)))
        return None

    def list_jobs(self, namespace: str | None) -> Iterator[Job]:
        """Yield the jobs in `namespace`, or in all namespaces if it is None, fetching one page at a time."""
        path = _build_path(API_VERSION, KIND, namespace)
        continue_token = None
        while True:
            page = self._send_request("GET", path, limit=_PAGE_SIZE, _continue=continue_token)
            yield from map(Job, page["items"])
            if not (continue_token := page["metadata"].get("continue")):
                return

    def list_pods(self, job: Job, *, consistent_read: bool) -> list[Pod]:
        """Return the pods of all of the job's attempts.

        A consistent read can make the API server read every pod of the namespace from etcd. Otherwise the list comes
        from its watch cache, which may be slightly stale.
        """
        response = self._send_request(
            "GET",
            _build_path("v1", "Pod", job.namespace),
            label_selector=f"{UID_LABEL}={job.uid}",
            resource_version=None if consistent_read else "0",
        )
        return [Pod(body) for body in response["items"]]

    def list_pod_events(self, job: Job, pod: Pod) -> list[KubeObject]:
        """Return the Events of a scheduled pod, except the scheduling failures that preceded its binding."""
        return self._list_events(job, pod.body, "reason!=FailedScheduling")

    def is_waiting_for_consumer(self, job: Job, claim: KubeObject) -> bool:
        """Return whether `claim` is bound only once a pod uses it.

        This is inferred from the claim's Events, because reading its StorageClass needs cluster-wide permissions.
        """
        return bool(self._list_events(job, claim, "reason=WaitForFirstConsumer"))

    def get_claim(self, job: Job, name: str) -> KubeObject | None:
        """Return a PersistentVolumeClaim in the job's namespace, or None if it does not exist."""
        with suppress(NotFoundError):
            return self._send_request("GET", _build_path("v1", "PersistentVolumeClaim", job.namespace, name))
        return None

    def is_missing(self, job: Job, kind: str, name: str) -> bool:
        """Return whether a core object in the job's namespace is known not to exist.

        The operator may not read Secrets, so a Secret is tested with a dry-run creation, which fails if it exists.
        """
        if kind == "Secret":
            with suppress(DynamicApiError):
                path = _build_path("v1", kind, job.namespace)
                self._send_request("POST", path, {"metadata": {"name": name}}, dry_run="All")
                return True
            return False
        try:
            self._send_request("GET", _build_path("v1", kind, job.namespace, name))
        except (NotFoundError, ForbiddenError) as error:
            return isinstance(error, NotFoundError)
        return False

    def expand_created_claim(self, job: Job, size: str) -> None:
        """Expand the claim that the operator created to `size`.

        Raise `CreateRejectedError` if the storage class, a quota or RBAC does not permit the expansion.
        """
        path = _build_path("v1", "PersistentVolumeClaim", job.namespace, job.resource_name)
        patch = {"spec": {"resources": {"requests": {"storage": size}}}}
        try:
            self._send_request("PATCH", path, patch, content_type="application/merge-patch+json")
        except DynamicApiError as error:
            detail = _parse_rejection(error).get("message")
            raise CreateRejectedError(f"cannot expand the claim {job.resource_name} to {size}: {detail}") from None

    def write_status(self, job: Job, status: Status) -> Job:
        """Replace the job's status, and return the stored job. Raise `StatusConflictError` if `job` is stale.

        An older CRD prunes the status fields that it does not define. Each such field is logged once.
        """
        path = f"{_build_path(API_VERSION, KIND, job.namespace, job.name)}/status"
        fields = status.to_wire()
        write_time = time.monotonic()
        try:
            stored_body = self._send_request("PUT", path, job.body | {"status": fields})
        except (ConflictError, NotFoundError):
            raise StatusConflictError from None
        # If only pruned fields differ, the write changes nothing and produces no watch event.
        if stored_body["metadata"]["resourceVersion"] != job.body["metadata"]["resourceVersion"]:
            self._health.expect_event(KIND, write_time)
        for name in fields.keys() - stored_body["status"].keys() - self._pruned_fields:
            self._pruned_fields.add(name)
            logger.warning("the CRD does not define status.%s; upgrade the CRD", name)
        return Job(stored_body)

    def create_object(self, body: KubeObject) -> None:
        """Create an object, or raise `CreateRejectedError`.

        An existing object is not modified, except that a NetworkPolicy receives the new spec. An API error for an
        Event is ignored, so that it does not block the job.
        """
        kind = body["kind"]
        try:
            with self._health.track_write(kind):
                self._post_object(body)
        except DynamicApiError as error:
            if kind == "Event":
                return
            _raise_unless_existing(body, error)
            if kind == "NetworkPolicy":
                self._replace_field(body, "/spec", body["spec"])

    def dry_run_create(self, body: KubeObject) -> None:
        """Raise `CreateRejectedError` if the API server would reject `body`."""
        try:
            self._post_object(body, dry_run="All")
        except DynamicApiError as error:
            _raise_unless_existing(body, error)

    def stop_sidecars(self, pod: Pod) -> None:
        """Make the kubelet stop the remaining containers of `pod`, while keeping the pod and its logs."""
        body = pod.body | {"apiVersion": "v1", "kind": "Pod"}  # The items of a list response have neither field.
        self._replace_field(body, "/spec/activeDeadlineSeconds", SIDECAR_DEADLINE_SECONDS)

    def delete_pod(self, job: Job, pod: Pod, *, force: bool = False) -> None:
        """Delete `pod` if it exists. With `force`, the API server removes it without waiting for the kubelet."""
        options = {"gracePeriodSeconds": 0} if force else {}
        with suppress(NotFoundError):
            self._send_request("DELETE", _build_path("v1", "Pod", job.namespace, pod.name), options)

    def delete_job(self, job: Job) -> None:
        """Delete `job`, unless it has been modified since it was read."""
        options = {"preconditions": {name: job.body["metadata"][name] for name in ("uid", "resourceVersion")}}
        with suppress(NotFoundError, ConflictError):
            self._send_request("DELETE", _build_path(API_VERSION, KIND, job.namespace, job.name), options)

    def fetch_report(self, head: Pod) -> HeadReport:
        """Return the head's current report, or an empty one if it does not respond with a valid report.

        The operator polls the head, so that a job's pods need no API token.
        """
        host = f"[{head.ip_address}]" if ":" in str(head.ip_address) else head.ip_address
        url = f"http://{host}:{METRICS_PORT}{REPORT_PATH}"
        with (
            suppress(urllib3.exceptions.HTTPError, ValidationError),
            self._head_connections.request("GET", url, preload_content=False, redirect=False) as response,
        ):
            return HeadReport.model_validate_json(response.read(_MAX_REPORT_BYTES))
        return HeadReport()

    def _list_events(self, job: Job, involved_object: KubeObject, selector: str) -> list[KubeObject]:
        field_selector = f"involvedObject.uid={involved_object['metadata']['uid']},{selector}"
        response = self._send_request("GET", _build_path("v1", "Event", job.namespace), field_selector=field_selector)
        return list(response["items"])

    def _post_object(self, body: KubeObject, **options: Any) -> None:
        path = _build_path(body["apiVersion"], body["kind"], body["metadata"]["namespace"])
        self._send_request("POST", path, body, query_params=[("fieldValidation", "Strict")], **options)

    def _replace_field(self, body: KubeObject, field_path: str, value: object) -> None:
        """Set the field at the JSON pointer `field_path`.

        A Forbidden response is only logged: the first release's RBAC rules deny the patch, and that must not block a
        job during an upgrade.
        """
        kind = body["kind"]
        name = body["metadata"]["name"]
        path = _build_path(body["apiVersion"], kind, body["metadata"]["namespace"], name)
        patch: Any = [{"op": "add", "path": field_path, "value": value}]
        try:
            self._send_request("PATCH", path, patch, content_type="application/json-patch+json")
        except (ForbiddenError, NotFoundError) as error:
            detail = _parse_rejection(error).get("message")
            logger.warning("cannot update %s of %s %s: %s", field_path, kind, name, detail)

    def _send_request(self, method: str, path: str, body: KubeObject | None = None, **options: Any) -> KubeObject:
        response = self._api.request(
            method, path, body, serialize=False, _request_timeout=_API_TIMEOUT_SECONDS, **options
        )
        return json.loads(response.data)


def _parse_rejection(error: DynamicApiError) -> KubeObject:
    """Return the response body of a rejected request. Re-raise `error` if it is transient."""
    if not 400 <= error.status < 500 or error.status == 429:
        raise error
    return json.loads(error.body or "{}")


def _raise_unless_existing(body: KubeObject, error: DynamicApiError) -> None:
    rejection = _parse_rejection(error)
    if rejection.get("reason") != "AlreadyExists":
        # An admission webhook's message could contain a Secret's data.
        detail = error.reason if body["kind"] == "Secret" else rejection.get("message")
        raise CreateRejectedError(f"cannot create {body['kind']} {body['metadata']['name']}: {detail}") from None


def _build_path(api_version: str, kind: str, namespace: str | None, name: str | None = None) -> str:
    """Return the API path of one object, or of the collection if `name` is None."""
    path = "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
    if namespace:
        path += f"/namespaces/{namespace}"
    path += "/" + _IRREGULAR_PLURALS.get(kind, f"{kind.lower()}s")
    return path if name is None else f"{path}/{quote(name, '')}"
