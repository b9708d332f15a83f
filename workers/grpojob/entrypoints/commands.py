"""Implementations of `run`, `validate`, `eval` and `judge`. Relative paths resolve against the working directory."""

import asyncio
import itertools
import json
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from grpojob.data.columns import get_column, is_missing
from grpojob.data.dataset import RowDataset
from grpojob.data.messages import decode_cell
from grpojob.data.responses import ResponseSplitter
from grpojob.data.schema import Row
from grpojob.driver.runtime import JobRuntime
from grpojob.errors import UserError
from grpojob.observability.console import configure_logging
from grpojob.observability.records import build_judgement_records, summarize_evaluation
from grpojob.observability.server import JobMonitor
from grpojob.planning.placement import Placement, resolve_local_placement
from grpojob.reward.label_check import find_unmatchable_labels
from grpojob.reward.manager import RewardManager
from grpojob.reward.types import RewardInput
from grpojob.types import Episode, Tokens
from grpojob.utils.hub import hide_torch_from_transformers
from grpojob.utils.redaction import sanitize_text
from grpojob_api.enums import Outcome, Split, StopReason
from grpojob_api.spec.data import DataSource
from grpojob_api.spec.job import GRPOJob, Spec

MAX_COMPLETION_TOKENS = 1 << 24
MAX_LABEL_CHECK_ROWS = 20_000
_MAX_CONCURRENT_GROUPS = 4096
_IN_PROCESS_PLACEMENT = Placement()
_OUTCOMES_BY_SEVERITY = (Outcome.ERROR, Outcome.TIMEOUT, Outcome.OK, Outcome.SKIPPED)


async def run_local_job(job: GRPOJob, output_directory: Path, metrics_port: int | None) -> None:
    """Train on this machine, and serve metrics on loopback if `metrics_port` is set."""
    from grpojob.driver import job as driver

    configure_logging()
    monitor = JobMonitor(job)
    with monitor.serve("127.0.0.1", metrics_port) if metrics_port else nullcontext():
        await driver.run_job(job.spec, _resolve_placement(job.spec), output_directory, monitor)


async def validate_job(job: GRPOJob) -> None:
    """Load the tokenizer, data and handlers, and print any warnings and the first prompt. Raise on invalid input."""
    agent = job.spec.rollout.agent
    if not (agent and agent.python):  # a custom loop is imported in this process, and may import model classes
        hide_torch_from_transformers(job.spec.model)
    async with JobRuntime(job.spec, _IN_PROCESS_PLACEMENT) as runtime:
        loader = await runtime.create_prompt_loader()
        datasets = loader.datasets
        await runtime.start_judgers()
        runtime.reward_manager.validate_datasets(datasets)

    sampled_rows = (row for dataset in datasets for row in dataset.sample_evenly(MAX_LABEL_CHECK_ROWS))
    label_warnings = find_unmatchable_labels(job.spec.judgers, sampled_rows)
    for warning in label_warnings:
        print(sanitize_text(warning), file=sys.stderr)
    warning_count = len(label_warnings) + sum(len(dataset.unused_inputs) for dataset in datasets)
    status = f"is valid, with {warning_count} warning(s)" if warning_count else "is valid"
    train_row_count = sum(map(len, loader.train_datasets))
    print(f"{job.metadata.name} {status}: {train_row_count} training and {loader.eval_row_count} evaluation rows.")

    prompt = loader.first_prompt
    print(f"The first prompt, {len(prompt.tokens)} tokens:\n")
    print(sanitize_text(loader.model.decode(prompt.tokens)))
    if (label := prompt.row.label) is not None:
        print(sanitize_text(f"\nIts label, of type {type(label).__name__}: {label!r:.200}"))


async def evaluate_model(job: GRPOJob) -> None:
    """Evaluate `model.name` on `data.eval`, and print the summary as JSON."""
    from grpojob.driver import job as driver

    if not job.spec.data.eval:
        raise UserError("data.eval is not set; set it to the data source to evaluate on")
    async with JobRuntime(job.spec, replace(_resolve_placement(job.spec), is_training=False)) as runtime:
        loader = await runtime.create_prompt_loader()
        collector = await driver.start_collector(loader, runtime)
        await runtime.weight_sync.update_weights(0)
        episodes = await collector.collect_evaluation(0)
        reward_floor = runtime.reward_manager.reward_floor
        print(json.dumps(summarize_evaluation(episodes, loader.eval_row_count, job.spec.evaluation, reward_floor)))


async def judge_responses(job: GRPOJob, rows_path: Path) -> None:
    """Score the `response` of each row in `rows_path`, and print one JSON line per row, in order.

    Consecutive rows with the same prompt, label and data source form a group.
    """
    spec = job.spec
    source = DataSource(
        path=str(rows_path),
        dataSource=spec.data.train.data_source,
        promptField=spec.data.train.prompt_field,
        answerField=spec.data.train.answer_field,
    )
    dataset = RowDataset(spec.data, source, Split.EVAL, needs_prompt=False)
    async with JobRuntime(spec, _IN_PROCESS_PLACEMENT) as runtime:
        await runtime.start_judgers()
        reward_manager = runtime.reward_manager
        reward_manager.validate_datasets([dataset])
        splitter = ResponseSplitter(spec)
        reward_inputs = [_build_reward_input(row, spec, reward_manager, splitter) for row in dataset]
        groups = (list(group) for _, group in itertools.groupby(reward_inputs, _get_group_key))
        for group_batch in itertools.batched(groups, _MAX_CONCURRENT_GROUPS):
            batch_inputs = [reward_input for group in group_batch for reward_input in group]
            await asyncio.gather(*map(reward_manager.score_episode, batch_inputs))
            await asyncio.gather(*map(reward_manager.score_group, group_batch))
            print("\n".join(_format_scores(reward_input.episode) for reward_input in batch_inputs))


def _get_group_key(reward_input: RewardInput) -> object:
    """Return the key that the rows of a group share. A row without a prompt is a group of one."""
    row = reward_input.row
    return (row.prompt, row.label, row.data_source) if row.prompt else row.id


def _build_reward_input(row: Row, spec: Spec, reward_manager: RewardManager, splitter: ResponseSplitter) -> RewardInput:
    episode = _build_episode(row, splitter)
    if reward_manager.requires_parameter("completion_ids") and _get_cell(row, "completion_ids") is None:
        raise UserError(f"{row.location}: a judger needs a column 'completion_ids'")
    return RewardInput(
        row=row,
        episode=episode,
        completion_ids=_get_completion_ids(row),
        max_new_tokens=spec.rollout.sampling.max_new_tokens,
        steps=spec.trainer.steps,
    )


def _build_episode(row: Row, splitter: ResponseSplitter) -> Episode:
    """Return the single-turn episode that the columns of `row` describe. It has no token segments."""
    response = get_column(row.columns, "response")
    if not isinstance(response, str | int | float) or response != response:  # NaN differs from itself
        raise UserError(f"{row.location}: 'response' should be the text to judge, and is {response!r:.60}")
    stop_reason = _get_cell(row, "stop_reason") or StopReason.EOS
    if stop_reason not in list(StopReason):
        raise UserError(
            f"{row.location}: 'stop_reason' should be one of {', '.join(StopReason)}, and is {stop_reason!r:.60}"
        )
    if raw_response := get_column(row.columns, "raw_response"):  # a rollout file stores the reasoning separately
        reasoning = get_column(row.columns, "reasoning") or ""
        answer = str(response)
    else:
        raw_response = str(response)
        reasoning, answer = splitter.split(raw_response, row, StopReason(stop_reason))
    message = {"role": "assistant", "content": answer}
    if reasoning:
        message["reasoning_content"] = reasoning
    return Episode(
        group=row.id,
        messages=[*row.messages, message],
        response=answer,
        stop_reason=StopReason(stop_reason),
        segments=[],
        state=_get_cell(row, "state") or {},
        reasoning=reasoning,
        raw_response=raw_response,
    )


def _get_cell(row: Row, column: str) -> Any:
    """Return an optional column's value, decoded if it is a serialized list or dict, or None if it is missing."""
    value = get_column(row.columns, column)
    try:
        return None if is_missing(value) else decode_cell(value)
    except ValueError as error:
        raise UserError(f"{row.location}: {column!r}: {error}") from None


def _get_completion_ids(row: Row) -> Tokens:
    """Return the column `completion_ids`, or else `completion_tokens` zeros, which suffice for a length penalty."""
    try:
        if token_ids := _get_cell(row, "completion_ids"):
            return np.fromiter(token_ids, np.int32)
        if (token_count := int(_get_cell(row, "completion_tokens") or 0)) > MAX_COMPLETION_TOKENS:
            raise UserError(f"{row.location}: 'completion_tokens' is over {MAX_COMPLETION_TOKENS:,}")
        return np.zeros(token_count, np.int32)
    except (TypeError, ValueError, OverflowError):
        raise UserError(
            f"{row.location}: 'completion_ids' should be token ids, and 'completion_tokens' a count"
        ) from None


def _format_scores(episode: Episode) -> str:
    """Return a JSON line with the reward, the most severe outcome and each judger's result."""
    outcome = min((judgement.outcome for judgement in episode.judgements.values()), key=_OUTCOMES_BY_SEVERITY.index)
    judgers = build_judgement_records(episode.judgements)
    return json.dumps({"reward": episode.reward, "outcome": outcome, "judgers": judgers})


def _resolve_placement(spec: Spec) -> Placement:
    from grpojob.platforms.registry import get_gpu_count  # imports torch, which `validate` and `judge` avoid

    return resolve_local_placement(spec, get_gpu_count())
