"""The mapping from metrics.jsonl keys to Prometheus series in docs/metrics.md matches a training run."""

import pytest
from prometheus_client import CollectorRegistry

from grpojob.observability import prometheus
from grpojob_api.metrics import JOB_PREFIX
from tools.metrics_reference import RECORD_SERIES, UNEXPORTED_KEYS


def expand_key(value, components, placeholders):
    """Yield each value at the key path `components`, with the label values that its placeholders matched."""
    if not components:
        yield placeholders, value
    elif components[0].isupper():
        for name, child in value.items():
            yield from expand_key(child, components[1:], placeholders | {components[0]: name})
    else:
        yield from expand_key(value[components[0]], components[1:], placeholders)


def get_expected_samples(series, records):
    """Return the documented value of `series`, keyed by its labels as a tuple of items."""
    samples = {}
    for record in records if series.is_cumulative else records[-1:]:
        for placeholders, value in expand_key(record, series.key.split("."), {}):
            labels = tuple((label, placeholders.get(name, name)) for label, name in series.labels.items())
            samples[labels] = samples.get(labels, 0) + value
    return samples


def test_documented_series_equal_the_keys_of_metrics_jsonl(project, grpojob, monkeypatch):
    registry = CollectorRegistry()
    monkeypatch.setattr(prometheus, "CollectorRegistry", lambda: registry)
    project.write_manifest(trainer={"steps": 2}, algorithm={"klCoef": 0.1, "updatesPerBatch": 2, "clipHigh": 0.01})
    grpojob("run")
    records = project.read_records()

    exported_keys = {series.key.partition(".")[0] for series in RECORD_SERIES}
    assert sorted(records[-1]) == sorted([*exported_keys, *UNEXPORTED_KEYS])
    for series in RECORD_SERIES:
        expected_samples = get_expected_samples(series, records)
        assert expected_samples, series
        tolerance = 1e-3 if series.name == "phase_seconds" else 0  # The file rounds durations to milliseconds.
        for labels, expected_value in expected_samples.items():
            actual_value = registry.get_sample_value(JOB_PREFIX + series.name, {"grpojob": "tiny", **dict(labels)})
            assert actual_value == pytest.approx(expected_value, abs=tolerance), series
