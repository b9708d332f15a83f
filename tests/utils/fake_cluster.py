"""A simulated cluster that applies the operator's plans to one job."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from grpojob_operator.controller.attempt import ObservedState
from grpojob_operator.controller.planner import compute_plan
from grpojob_operator.kube.job import Job
from grpojob_operator.kube.pod import Pod
from tests.utils import tiny_models

START_TIME = datetime(2030, 1, 1, tzinfo=UTC)
_POD_NAME_PREFIX = "tiny-abcdef-"
_MAX_RECONCILE_COUNT = 9


class FakeCluster:
    """Stores one job and its pods. A deleted pod stays until `remove_deleted_pods`, as during its grace period.

    Each method that returns a value first reconciles the job, and returns its status.
    """

    def __init__(self, **spec_overrides):
        self.job_body = tiny_models.build_manifest(**spec_overrides)
        self.job_body["metadata"] |= {"namespace": "team", "uid": "abcdef-123", "generation": 1}
        self.pods = {}
        self.removed_pods = []
        self.event_reasons = []
        self.default_image = "worker:1"
        self.now = START_TIME
        self.storage_request = None
        self.created_claim = None
        self.last_plan = None
        self.reconcile()

    @property
    def status(self):
        return self.job_body["status"]

    @property
    def pod_names(self):
        """The names of the pods that are not being deleted, without the job's prefix."""
        return self._get_short_names(is_deleting=False)

    @property
    def deleting_pod_names(self):
        return self._get_short_names(is_deleting=True)

    def reconcile(self, progress=None, **observations):
        """Apply plans until one changes nothing. `observations` are additional fields of `ObservedState`."""
        for _ in range(_MAX_RECONCILE_COUNT):
            previous_state = json.dumps([self.job_body, self.pods])
            observed = ObservedState(
                pods=[Pod(body) for body in self.pods.values()],
                removed_pods=self.removed_pods,
                progress=progress,
                storage_request=self.storage_request,
                created_claim=self.created_claim,
            )
            observed = replace(observed, **observations)
            self.last_plan = compute_plan(Job(self.job_body), observed, self.default_image, self.now)
            self._apply_plan(self.last_plan)
            if json.dumps([self.job_body, self.pods]) == previous_state:
                return self.status
        raise AssertionError(f"the job did not reach a fixed point in {_MAX_RECONCILE_COUNT} reconciles")

    def start_pods(self):
        """Bind every pod to a node, and start those that have no status yet."""
        for body in self.pods.values():
            body.setdefault("status", {"phase": "Running"})
            body["spec"]["nodeName"] = "node"
        return self.reconcile()

    def terminate_pod(self, short_name, exit_code, message="", reason="Error"):
        body = self.pods[_POD_NAME_PREFIX + short_name]
        state = {"terminated": {"exitCode": exit_code, "message": message, "reason": reason}}
        container_statuses = [{"name": body["spec"]["containers"][0]["name"], "state": state}]
        body["status"] = {"phase": "Failed" if exit_code else "Succeeded", "containerStatuses": container_statuses}

    def patch_spec(self, **spec_overrides):
        self.job_body["spec"] = tiny_models.deep_merge(self.job_body["spec"], spec_overrides)
        self.job_body["metadata"]["generation"] += 1
        return self.reconcile()

    def advance_time(self, seconds):
        self.now += timedelta(seconds=seconds)
        return self.reconcile()

    def remove_deleted_pods(self):
        self.pods = {name: body for name, body in self.pods.items() if not Pod(body).is_deleting}
        return self.reconcile()

    def _apply_plan(self, plan):
        self.job_body["status"] = plan.status_builder.status.to_wire()
        for body in plan.status_builder.build_events() + plan.objects_to_create:
            if body["kind"] == "Pod":
                body["metadata"]["creationTimestamp"] = self.now.isoformat()
                self.pods[body["metadata"]["name"]] = body
            elif body["kind"] == "Event":
                self.event_reasons.append(body["reason"])
        for pod in plan.pods_to_delete:
            pod.body["metadata"]["deletionTimestamp"] = self.now.isoformat()

    def _get_short_names(self, *, is_deleting):
        names = (name for name, body in self.pods.items() if Pod(body).is_deleting == is_deleting)
        return {name.removeprefix(_POD_NAME_PREFIX) for name in names}
