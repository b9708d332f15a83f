"""The operator's Prometheus metrics."""

import collections
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from grpojob_api.enums import RestartCause
from grpojob_api.metrics import OPERATOR_METRICS, OPERATOR_PREFIX
from grpojob_api.status import Phase, Status


class OperatorMetrics(Collector):
    """Exports `OPERATOR_METRICS` through `registry`."""

    def __init__(self) -> None:
        disable_created_metrics()
        self.registry = CollectorRegistry()
        self.job_statuses: dict[tuple[str, str], Status] = {}
        """Keyed by namespace and name."""
        self.reconcile_seconds = Histogram(
            *_get_name_and_description("reconcile_seconds"),
            buckets=OPERATOR_METRICS["reconcile_seconds"].buckets,
            registry=self.registry,
        )
        self.reconcile_errors = Counter(*_get_name_and_description("reconcile_errors"), registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        """Yield the job and restart counts. They derive from `job_statuses`, so an operator restart keeps them."""
        job_statuses = self.job_statuses.copy()
        jobs = GaugeMetricFamily(*_get_name_and_description("jobs"), labels=OPERATOR_METRICS["jobs"].labels)
        phase_counts = collections.Counter(status.phase for status in job_statuses.values())
        for phase in Phase:
            jobs.add_metric([phase], phase_counts[phase])
        yield jobs

        restart_labels = OPERATOR_METRICS["restarts"].labels
        restarts = CounterMetricFamily(*_get_name_and_description("restarts"), labels=restart_labels)
        for (namespace, name), status in job_statuses.items():
            for cause in RestartCause:
                restarts.add_metric([namespace, name, cause], status.restart_causes.get(cause, 0))
        yield restarts


def _get_name_and_description(name: str) -> tuple[str, str]:
    return OPERATOR_PREFIX + name, OPERATOR_METRICS[name].description
