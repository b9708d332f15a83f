"""Decides whether a response caused a handler's failure.

If failures were only unscored, a model could avoid a low reward by making the handler crash or time out.

A failure is attributed to the response if it recurs while the handler still scores another response of the group.
A failure that does not recur is replaced by the new score. Any other failure stays out of the loss.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from grpojob.reward.types import RewardInput
from grpojob.types import Judgement
from grpojob_api.enums import Outcome

# After this many timeouts without a success, a batched handler is tested on its last successful input.
_MAX_LEADING_TIMEOUTS = 3


class CallResult(NamedTuple):
    """The judgements of one handler call, and whether it failed because a service was unavailable."""

    judgements: list[Judgement]
    is_outage: bool = False

    @property
    def has_failed(self) -> bool:
        """Whether the call left any episode unscored because of a failure."""
        return any(map(is_unscored_failure, self.judgements))


type CallHandler = Callable[[Sequence[RewardInput]], Awaitable[CallResult]]


def is_unscored_failure(judgement: Judgement) -> bool:
    """Return whether the handler failed, and neither `onTimeout` nor a built-in's fallback supplied a score."""
    return judgement.outcome.is_failure and judgement.score is None


async def retry_failures(
    call_handler: CallHandler, group: Sequence[RewardInput], judgements: list[Judgement]
) -> list[Judgement]:
    """Return the final judgements of `group`, for a handler that takes one episode."""
    failed_indices = [index for index, judgement in enumerate(judgements) if is_unscored_failure(judgement)]
    if not failed_indices:
        return judgements
    controls = [
        reward_input
        for reward_input, judgement in zip(group, judgements, strict=True)
        if not judgement.outcome.is_failure
    ]

    async def is_control_scored() -> bool:
        return not (await call_handler(controls[:1])).judgements[0].outcome.is_failure

    # The control runs before and after the retries, since an outage may begin or end during them.
    if not (controls and await is_control_scored()):
        return judgements
    retries = await asyncio.gather(*(call_handler([group[index]]) for index in failed_indices))
    is_still_working = any(retry.has_failed for retry in retries) and await is_control_scored()
    updated = {
        index: _attribute_failure(retry, is_still_working) for index, retry in zip(failed_indices, retries, strict=True)
    }
    return [updated.get(index, judgement) for index, judgement in enumerate(judgements)]


async def isolate_failures(
    call_handler: CallHandler,
    group: Sequence[RewardInput],
    result: CallResult,
    last_successful_group: Sequence[RewardInput],
) -> list[Judgement]:
    """Return the final judgements of `group`, for a batched handler whose call gave `result`.

    Each failed response is judged alone. Those that succeed are then judged together, which is also the control.
    """
    if not result.has_failed or result.is_outage:
        return result.judgements
    pending_indices = deque(
        index for index, judgement in enumerate(result.judgements) if is_unscored_failure(judgement)
    )
    has_succeeded = len(pending_indices) < len(group)
    timeout_count = 0
    failures: dict[int, CallResult] = {}
    while pending_indices:
        index = pending_indices.popleft()
        retry = await call_handler([group[index]])
        if retry.has_failed:
            failures[index] = retry
            timeout_count += retry.judgements[0].outcome is Outcome.TIMEOUT
        elif not has_succeeded:  # the earlier failures may belong to an outage that has just ended
            pending_indices.extend(failures)
            has_succeeded = True
            failures = {}
        may_be_hung = not has_succeeded and timeout_count == len(failures) == _MAX_LEADING_TIMEOUTS
        if may_be_hung and (not last_successful_group or (await call_handler(last_successful_group)).has_failed):
            return result.judgements
    if not (remaining_inputs := [reward_input for index, reward_input in enumerate(group) if index not in failures]):
        return result.judgements
    control = await call_handler(remaining_inputs)
    remaining_judgements = iter(control.judgements)
    return [
        _attribute_failure(failures[index], not control.has_failed) if index in failures else next(remaining_judgements)
        for index in range(len(group))
    ]


def _attribute_failure(retry: CallResult, is_handler_working: bool) -> Judgement:
    (judgement,) = retry.judgements
    if retry.has_failed and is_handler_working and not retry.is_outage:
        return replace(judgement, is_caused_by_response=True)
    return judgement
