"""Writing and reading the JSON Lines files of a run directory."""

import json

import pytest

from grpojob.errors import UserError
from grpojob.storage.journal import read_records, scan_lines
from grpojob.storage.layout import METRICS_FILE, get_rollout_path
from grpojob.storage.run_directory import RunDirectory


def test_rollout_file_stores_values_that_orjson_rejects(tmp_path):
    values = ["é\n\u2028", "half \ud83d", 1 << 70, {1: 2}, tmp_path]
    with RunDirectory(tmp_path, {}) as run_directory:
        run_directory.write_rollouts(1, ({"extras": value} for value in values))
    stored_values = [record["extras"] for record in read_records(get_rollout_path(tmp_path, 1))]
    assert stored_values == ["é\n\u2028", "half ?", 1 << 70, {"1": 2}, str(tmp_path)]


def test_records_are_appended_to_a_file_that_an_editor_has_replaced(tmp_path):
    metrics_path = tmp_path / METRICS_FILE
    with RunDirectory(tmp_path, {}) as run_directory:
        run_directory.truncate_after_step(0)
        run_directory.append_record(METRICS_FILE, {"step": 1})
        (tmp_path / "copy").write_bytes(metrics_path.read_bytes())
        (tmp_path / "copy").replace(metrics_path)
        run_directory.append_record(METRICS_FILE, {"step": 2})
    assert metrics_path.read_text() == '{"step": 1}\n{"step": 2}\n'


def test_truncation_returns_the_records_that_remain_in_the_file(tmp_path):
    records = [{"step": step, "stop_reasons": {"eos": 1}} for step in (1, 2, 3)]
    with RunDirectory(tmp_path, {}) as run_directory:
        for record in records:
            run_directory.append_record(METRICS_FILE, record)
        history = run_directory.truncate_after_step(2)
    assert history.step_records == read_records(tmp_path / METRICS_FILE) == records[:2]
    assert history.evaluation_records == []


def test_scan_distinguishes_invalid_lines_from_an_incomplete_last_line(tmp_path):
    path = tmp_path / "lines.jsonl"
    assert scan_lines(path, json.loads) == []
    path.write_bytes(b'{"a": 1}\n\nnote\n{"a": 2')
    lines = scan_lines(path, json.loads)
    assert [(line.line_number, line.record, line.is_complete) for line in lines] == [
        (1, {"a": 1}, True),
        (3, None, True),
        (4, None, False),
    ]
    assert [line.is_complete for line in scan_lines(path, json.loads, max_bytes=8)] == [False]
    with pytest.raises(UserError, match="line 3 is not JSON"):
        read_records(path)
    path.write_bytes(b'{"a": 1}\n{"a": 2')
    assert read_records(path) == [{"a": 1}]
