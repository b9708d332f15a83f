"""Selects the judgers that cover an episode, calls them, and combines their scores into a reward."""

import asyncio
import hashlib
import logging
import pickle
import time
from collections.abc import Awaitable, Iterable, Sequence

from grpojob.algorithms.advantages import is_penalized_for_repetition
from grpojob.data.dataset import RowDataset
from grpojob.data.schema import Row
from grpojob.errors import JobError, UserError
from grpojob.process_pool.snapshot import CodeSnapshot, compute_snapshot_digest
from grpojob.process_pool.types import CallFailure
from grpojob.reward.argument_binding import LABEL_PARAMETERS, SUPPLIED_PARAMETERS, build_arguments
from grpojob.reward.attribution import CallResult, is_unscored_failure, isolate_failures, retry_failures
from grpojob.reward.builtin.registry import BUILTINS
from grpojob.reward.judger_pool import JudgerPool
from grpojob.reward.types import Arguments, CallingConvention, HandlerSignature, RewardInput, covers_data_source
from grpojob.types import Episode, Judgement
from grpojob.utils.numerics import clamp_to_finite, compute_sum
from grpojob_api.enums import Outcome
from grpojob_api.spec.job import Spec
from grpojob_api.spec.judgers import JudgerSpec

log = logging.getLogger(__name__)

_FATAL_FAILURE_RATE = 0.9
_MIN_FAILURE_RATE_SAMPLES = 8
_TRL_TRAINER_PARAMETERS = {"trainer_state", "log_extra", "log_metric"}


class JudgerClient:
    """Calls one judger's handler, and records its judgements on the episodes."""

    signature: HandlerSignature
    """Set by `start`."""

    def __init__(self, judger: JudgerSpec, pool: JudgerPool) -> None:
        self.judger = judger
        self.pool = pool
        self.inflight_count = 0
        builtin = judger.handler.builtin
        incorrect_score = BUILTINS[builtin].incorrect_score if builtin else None
        # With a negative weight, the score of an incorrect answer is the best one, so a failure must not receive it.
        self._killed_call_score = incorrect_score if judger.weight >= 0 else None
        self.min_weighted_score = (
            0.0 if incorrect_score is None else min(0, judger.weight * incorrect_score, judger.weight)
        )
        """The lowest contribution to a reward that is known so far, and at most 0."""
        self._last_successful_group: Sequence[RewardInput] = ()

    async def start(self) -> None:
        """Load the handler in every replica."""
        self.signature = await self.pool.start()

    async def score_episode(self, reward_input: RewardInput) -> None:
        """Call a handler that is not batched on one episode."""
        name = self.judger.name
        start_time = time.monotonic()
        (reward_input.episode.judgements[name],) = (await self._call_handler([reward_input])).judgements
        reward_input.episode.judger_seconds[name] = time.monotonic() - start_time

    async def score_group(self, group: Sequence[RewardInput]) -> None:
        """Call the handler on `group` if it is batched, then retry the failures and attribute those that recur."""
        name = self.judger.name
        episodes = [reward_input.episode for reward_input in group]
        if self.signature.is_batched:
            start_time = time.monotonic()
            result = await self._call_handler(group)
            judgements = await isolate_failures(self._call_handler, group, result, self._last_successful_group)
            if not result.has_failed:
                self._last_successful_group = group
            for episode in episodes:
                episode.judger_seconds[name] = time.monotonic() - start_time
        else:
            first_judgements = [episode.judgements[name] for episode in episodes]
            judgements = await retry_failures(self._call_handler, group, first_judgements)
        for episode, judgement in zip(episodes, judgements, strict=True):
            episode.judgements[name] = judgement
        weighted_scores = [self.judger.weight * (judgement.score or 0.0) for judgement in judgements]
        self.min_weighted_score = clamp_to_finite(min(self.min_weighted_score, *weighted_scores))

    async def _call_handler(self, inputs: Sequence[RewardInput]) -> CallResult:
        arguments = build_arguments(inputs, self.signature, transcript=self.judger.transcript)
        self.inflight_count += 1
        try:
            result = await self.pool.call_handler(_copy_shared_items(arguments) if len(inputs) > 1 else arguments)
        finally:
            self.inflight_count -= 1
        if isinstance(result, CallFailure):
            return CallResult([self._convert_failure(result)] * len(inputs), result.is_outage)
        return CallResult(result)

    def _convert_failure(self, failure: CallFailure) -> Judgement:
        """Return the judgement of a failed call.

        A response that hangs or crashes a built-in grader is scored as incorrect. Otherwise a model could avoid that
        score by causing the failure.
        """
        outcome = Outcome.TIMEOUT if failure.timed_out else Outcome.ERROR
        if failure.timed_out and self.judger.on_timeout is not None:
            return Judgement(outcome, score=self.judger.on_timeout, error=failure.message)
        score = self._killed_call_score if failure.killed else None
        return Judgement(outcome, score=score, error=failure.message, is_caused_by_response=score is not None)


class RewardManager:
    """Scores episodes with all judgers. It is the only writer of `Episode.judgements` and `Episode.reward`.

    Call `score_episode` as each episode ends, and `score_group` once all those calls for its group have returned.
    """

    def __init__(self, spec: Spec, pools: Sequence[JudgerPool]) -> None:
        self._clients = [JudgerClient(judger, pool) for judger, pool in zip(spec.judgers, pools, strict=True)]
        self._weights = {judger.name: judger.weight for judger in spec.judgers}
        self._algorithm = spec.algorithm
        self._stop_rules = spec.algorithm.stop_reasons
        self._masked_stop_reasons = {reason for reason, rule in self._stop_rules.items() if rule.mask}
        self.reward_floor = min([0.0, *(rule.reward or 0.0 for rule in self._stop_rules.values())])
        """The lowest reward that is known to be possible, and at most 0. Reported means count a failure as this."""

    async def start(self) -> None:
        """Load all handlers concurrently. Raise UserError if one cannot be imported, built or called."""
        await asyncio.gather(*(client.start() for client in self._clients))

    @property
    def inflight_count(self) -> int:
        """The number of handler calls that are queued or running."""
        return sum(client.inflight_count for client in self._clients)

    @property
    def rewards_digest(self) -> str:
        """The digest that marks a change of rewards in metrics.jsonl."""
        return compute_rewards_digest((client.judger, client.pool.snapshot) for client in self._clients)

    def requires_parameter(self, parameter: str) -> bool:
        """Return whether any handler has `parameter` without a default."""
        return any(parameter in client.signature.required_parameters for client in self._clients)

    def validate_datasets(self, datasets: Iterable[RowDataset]) -> None:
        """Raise UserError if a data source has no judger, or lacks a label or a column that its judgers require."""
        for dataset in datasets:
            for source_index, (data_source, first_row_index) in enumerate(dataset.data_sources.items()):
                row = dataset[first_row_index]
                if not (clients := self._select_clients(data_source)):
                    raise UserError(
                        f"{row.location}: no judger's dataSources has its data_source, {data_source!r}; "
                        "add it to one judger's dataSources"
                    )
                for client in clients:
                    required = client.signature.required_parameters
                    if required & LABEL_PARAMETERS and data_source in dataset.missing_label_errors:
                        raise UserError(dataset.missing_label_errors[data_source])
                    if missing := required - SUPPLIED_PARAMETERS - _TRL_TRAINER_PARAMETERS - row.columns.keys():
                        raise UserError(
                            f"{row.location}: judger {client.judger.name} needs a column {min(missing)!r}; "
                            "add the column, or give the handler's parameter a default"
                        )
                    if source_index == 0:
                        _warn_about_unbound_columns(client, row)

    async def score_episode(self, reward_input: RewardInput) -> None:
        """Record the judgements of the handlers that take one episode. A failure is recorded, not raised."""
        clients = self._select_clients(reward_input.row.data_source)
        await _run_concurrently(
            [client.score_episode(reward_input) for client in clients if not client.signature.is_batched]
        )

    async def score_group(self, group: Sequence[RewardInput]) -> None:
        """Call the batched handlers, retry failures, and set the final reward of each episode of one prompt."""
        if not group:
            return
        clients = self._select_clients(group[0].row.data_source)
        await _run_concurrently([client.score_group(group) for client in clients])
        group_floor = compute_sum([client.min_weighted_score for client in clients])
        self.reward_floor = min(self.reward_floor, group_floor)
        episodes = [reward_input.episode for reward_input in group]
        for episode in episodes:
            episode.reward = self._compute_reward(episode)
        self._penalize_repetition(episodes, group_floor)

    def check_failure_rate(self, episodes: Sequence[Episode]) -> None:
        """Raise JobError with a judger's first error if it failed on nearly all of `episodes`.

        Timeouts that `onTimeout` scores are not failures.
        """
        for judger in (client.judger for client in self._clients):
            judgements = [episode.judgements[judger.name] for episode in episodes if judger.name in episode.judgements]
            tolerated_outcome = None if judger.on_timeout is None else Outcome.TIMEOUT
            errors = [
                judgement.error
                for judgement in judgements
                if judgement.outcome.is_failure and judgement.outcome is not tolerated_outcome
            ]
            if len(judgements) >= _MIN_FAILURE_RATE_SAMPLES and len(errors) >= _FATAL_FAILURE_RATE * len(judgements):
                raise JobError(
                    f"judger {judger.name} failed on {len(errors)} of {len(judgements)} responses: {errors[0]}"
                )

    def _select_clients(self, data_source: str | None) -> list[JudgerClient]:
        return [client for client in self._clients if covers_data_source(client.judger, data_source)]

    def _compute_reward(self, episode: Episode) -> float | None:
        """Return the reward that `algorithm.stopReasons` fixes, else the weighted sum of the scores.

        Return None, never 0, if a judger failed or none gave a score.
        """
        if (rule := self._stop_rules.get(episode.stop_reason)) and rule.reward is not None:
            return rule.reward
        scores = [
            clamp_to_finite(self._weights[name] * judgement.score)
            for name, judgement in episode.judgements.items()
            if judgement.score is not None
        ]
        if not scores or any(map(is_unscored_failure, episode.judgements.values())):
            return None
        return compute_sum(scores)

    def _penalize_repetition(self, episodes: Sequence[Episode], group_floor: float) -> None:
        """Give each episode that stopped for repetition the lowest unmasked reward of the group, and at most 0.

        If such an episode is unscored, it counts as `group_floor`, so a handler failure does not avoid the penalty.
        """
        penalized = [episode for episode in episodes if is_penalized_for_repetition(episode, self._algorithm)]
        if not penalized:
            return
        upper_bounds = [group_floor if episode.reward is None else 0.0 for episode in penalized]
        group_rewards = [
            episode.reward
            for episode in episodes
            if episode.reward is not None and episode.stop_reason not in self._masked_stop_reasons
        ]
        min_reward = min(upper_bounds + group_rewards)
        for episode in penalized:
            episode.reward = min_reward


def compute_rewards_digest(judgers: Iterable[tuple[JudgerSpec, CodeSnapshot]]) -> str:
    """Return a digest of the judgers' scoring settings and of the code that they run.

    A single-file handler without `onTimeout` has the digest that earlier releases recorded, so that resuming such a
    run reports no change.
    """
    digest = hashlib.sha256()
    for judger, snapshot in judgers:
        source, _, attribute = (judger.handler.python or "").rpartition(":")
        modules = dict(snapshot)
        # The handler's file is the first entry of its snapshot.
        digest.update(modules.pop(next(iter(modules))).content if source.endswith(".py") else source.encode())
        digest.update(compute_snapshot_digest(modules))
        handler = [attribute, judger.handler.builtin, judger.handler.url]
        settings = [handler, judger.options, judger.weight, judger.data_sources, judger.transcript]
        digest.update(repr(settings if judger.on_timeout is None else [*settings, judger.on_timeout]).encode())
    return digest.hexdigest()[:8]


def _warn_about_unbound_columns(client: JudgerClient, row: Row) -> None:
    """Warn about each parameter that is named like a column of `row`, but keeps its default.

    Only TRL's calling convention passes columns by name.
    """
    signature = client.signature
    if signature.convention is CallingConvention.TRL:
        return
    for name in sorted((row.columns.keys() & signature.parameters) - SUPPLIED_PARAMETERS - signature.aliases.keys()):
        log.warning("judger %s: its parameter %r does not get that column; use row[%r]", client.judger.name, name, name)


async def _run_concurrently(calls: list[Awaitable[None]]) -> None:
    if calls:
        # A single call is awaited directly, because wrapping it in a task would double its cost.
        await (calls[0] if len(calls) == 1 else asyncio.gather(*calls))


def _copy_shared_items(arguments: Arguments) -> Arguments:
    """Give each episode of a batched call its own copy of the row's values, which the handler may mutate."""

    def copy_item(item: object) -> object:
        return pickle.loads(pickle.dumps(item)) if isinstance(item, dict | list) else item

    return {name: [*map(copy_item, value)] if isinstance(value, list) else value for name, value in arguments.items()}
