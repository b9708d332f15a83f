"""Samples the groups that the report shows, within a size budget, so that each stop reason is represented."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import orjson

from grpojob.observability.report.reader import EpisodeRecord, RunReader
from grpojob.types import Record

_MAX_TOTAL_BYTES = 4_000_000  # Plotly adds 5 MB
_MAX_GROUP_BYTES = _MAX_TOTAL_BYTES // 8
_MAX_READ_BYTES = 8 << 20
_MAX_STEP_COUNT = 60
_MAX_MESSAGE_COUNT = 60
_MAX_TEXT_LENGTH = 4000
_MAX_JAVASCRIPT_INTEGER_BITS = 53


def sample_groups(run: RunReader) -> list[Record]:
    """Return groups from evenly spaced steps and from the step at which each stop reason peaked, newest first."""
    steps = run.steps
    if not steps:
        return []
    reasons = sorted({reason for record in steps for reason in record["stop_reasons"]})
    peak_steps = [max(steps, key=lambda record: record["stop_reasons"].get(reason, 0)) for reason in reasons]
    spaced_steps = steps[:: math.ceil(len(steps) / _MAX_STEP_COUNT)]
    step_numbers = dict.fromkeys(record["step"] for record in [steps[-1], *peak_steps, *spaced_steps])
    max_step_bytes = 3 * _MAX_TOTAL_BYTES // len(step_numbers)
    candidates = [list(_read_groups(run, step, max_step_bytes)) for step in step_numbers]
    groups = []
    remaining_bytes = _MAX_TOTAL_BYTES
    for size, group in filter(None, itertools.chain(*itertools.zip_longest(*candidates))):
        if size <= remaining_bytes:
            groups.append(group)
            remaining_bytes -= size
    return sorted(groups, key=lambda group: (-group["step"], group["group"]))


def _read_groups(run: RunReader, step: int, max_bytes: int) -> Iterator[tuple[int, Record]]:
    """Yield the step's groups with their sizes in the page, until the sizes sum to `max_bytes`."""
    groups: dict[int, list[EpisodeRecord]] = defaultdict(list)
    for episode in _sort_distinct_reasons_first(run.read_episodes(step, _MAX_READ_BYTES)):
        groups[episode["group"]].append(episode)
    for episodes in groups.values():
        size, group = _build_bounded_group(step, _sort_distinct_reasons_first(episodes))
        yield size, group
        if (max_bytes := max_bytes - size) <= 0:
            return


def _sort_distinct_reasons_first(episodes: list[EpisodeRecord]) -> list[EpisodeRecord]:
    first_by_reason = {episode["stop_reason"]: id(episode) for episode in reversed(episodes)}
    return sorted(episodes, key=lambda episode: id(episode) != first_by_reason[episode["stop_reason"]])


def _build_bounded_group(step: int, episodes: list[EpisodeRecord]) -> tuple[int, Record]:
    """Return the size and the record of a group, with as many of its episodes as fit `_MAX_GROUP_BYTES`."""
    included_count = len(episodes)
    while True:
        group = _build_group(step, episodes[:included_count]) | {"episode_count": len(episodes)}
        encoded = orjson.dumps(group)
        size = len(encoded) + 5 * encoded.count(b"<")  # the page escapes each as \u003c
        if size <= _MAX_GROUP_BYTES or included_count == 1:
            return size, group
        included_count //= 2


def _build_group(step: int, episodes: list[EpisodeRecord]) -> Record:
    """Return a group's record. The episodes' common message prefix is stored once, as the prompt."""
    columns = zip(*(episode["messages"][:-1] for episode in episodes), strict=False)
    prompt = [
        column[0] for column in itertools.takewhile(lambda column: column.count(column[0]) == len(column), columns)
    ]
    sorted_episodes = sorted(episodes, key=lambda episode: (episode["reward"] is None, -(episode["reward"] or 0)))
    records = [
        {**episode, "messages": _truncate_messages(episode["messages"][len(prompt) :])} for episode in sorted_episodes
    ]
    group = {"step": step, "group": episodes[0]["group"], "prompt": _truncate_messages(prompt), "episodes": records}
    return _truncate_strings(group)


def _truncate_messages(messages: list[Record]) -> list[Record]:
    omitted_count = len(messages) - _MAX_MESSAGE_COUNT
    half = _MAX_MESSAGE_COUNT // 2
    if omitted_count <= 0:
        return messages
    return [*messages[:half], {"role": "note", "content": f"[{omitted_count} more messages]"}, *messages[-half:]]


def _truncate_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _truncate_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_truncate_strings, value))
    if isinstance(value, str) and (omitted_count := len(value) - _MAX_TEXT_LENGTH) > 0:
        half = _MAX_TEXT_LENGTH // 2
        return f"{value[:half]}\n[{omitted_count} more characters]\n{value[-half:]}"
    return str(value) if isinstance(value, int) and value.bit_length() > _MAX_JAVASCRIPT_INTEGER_BITS else value
