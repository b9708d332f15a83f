"""Binds a handler's arguments by parameter name, in XTuner's, verl's, TRL's and grpojob's conventions."""

import itertools
import json
import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from grpojob.reward.types import Arguments, CallingConvention, HandlerSignature, RewardInput
from grpojob.types import Message

type Getters = dict[str, Callable[[RewardInput], Any]]

LABEL_PARAMETERS = {"label", "ground_truth", "ground_truths"}
TRL_PARAMETERS = ("completions", "prompts", "completion_ids")
# Both are in the order in which verl's `prime` manager passes them.
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
VERL_BATCH_ARGUMENTS = ("data_sources", "solution_strs", "ground_truths", "extra_infos")

_ROLE = r"(?:tool|assistant|user|system)"
# Content that could be mistaken for the structure of a transcript.
_TRANSCRIPT_SYNTAX = re.compile(
    rf"""
    ^ \W{{0,20}} {_ROLE} \W{{0,9}} :  # a role header at the start of a line: "**Tool**:"
    | {_ROLE} : \s* $                 # a role header at the end of a line
    | \{{"name":                      # a tool call
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)


def _get_turns(reward_input: RewardInput) -> list[Message]:
    return reward_input.episode.messages[len(reward_input.row.messages) :]


def _get_ground_truth(reward_input: RewardInput) -> Any:
    """Return the label, with a number converted to text unless the row has verl's schema.

    verl's scorers compare it with text, so a number would silently never match.
    """
    label = reward_input.row.label
    return str(label) if isinstance(label, int | float) and "reward_model" not in reward_input.row.columns else label


def _get_extra_info(reward_input: RewardInput) -> Any:
    return reward_input.row.columns.get("extra_info") or {}


def _get_solution(reward_input: RewardInput) -> str:
    """Return all that follows the prompt, as verl decodes it."""
    return reward_input.episode.raw_completion or reward_input.episode.raw_response


def _get_tagged_response(reward_input: RewardInput) -> str:
    """Return the completion with its think tags, or an empty string if its reasoning never ended."""
    return reward_input.episode.raw_response if reward_input.episode.response else ""


def _build_verl_extra_info(reward_input: RewardInput) -> Any:
    """Add the keys that verl's reward managers add to the row's `extra_info`."""
    extra_info = _get_extra_info(reward_input)
    if not isinstance(extra_info, dict):
        return extra_info
    # verl counts the prompt, each completion, and each run of messages between completions.
    runs = itertools.groupby(_get_turns(reward_input), key=lambda message: message["role"] == "assistant")
    turn_count = 1 + sum(len(list(run)) if is_completion else 1 for is_completion, run in runs)
    state = reward_input.episode.state
    tool_fields = {"tool_rewards": state["tool_rewards"]} if "tool_rewards" in state else {}
    reward_scores = reward_input.row.columns.get("reward_scores") or {}
    return extra_info | tool_fields | {"num_turns": turn_count, "rollout_reward_scores": reward_scores}


def _build_trl_completion(reward_input: RewardInput) -> str | list[Message]:
    if isinstance(reward_input.row.prompt, str):
        return reward_input.episode.raw_response
    turns = _get_turns(reward_input)
    if len(turns) == 1 and not turns[0].get("tool_calls"):
        return [{"role": "assistant", "content": reward_input.episode.raw_response}]
    return turns


def _render_transcript(reward_input: RewardInput) -> str:
    return "\n\n".join(map(_render_message, _get_turns(reward_input)))


def _render_message(message: Message) -> str:
    """Render one message. Content that resembles a role header or a tool call is quoted, so it cannot forge one."""
    content = message.get("content") or ""
    if _TRANSCRIPT_SYNTAX.search(content):
        content = "\n".join(f"> {line}" for line in content.splitlines())
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or [])
    return "\n".join(filter(None, [f"{message['role']}:", content, *calls]))


GETTERS: Getters = {
    "response": lambda reward_input: reward_input.episode.response,
    "reasoning": lambda reward_input: reward_input.episode.reasoning,
    "raw_response": lambda reward_input: reward_input.episode.raw_response,
    "solution_str": _get_solution,
    "predict_str": _get_solution,
    "label": lambda reward_input: reward_input.row.label,
    "ground_truth": _get_ground_truth,
    "extra_info": _get_extra_info,
    "data_source": lambda reward_input: reward_input.row.data_source,
    "row": lambda reward_input: reward_input.row.columns,
    "messages": lambda reward_input: reward_input.episode.messages,
    "turns": _get_turns,
    "stop_reason": lambda reward_input: reward_input.episode.stop_reason.value,
    "state": lambda reward_input: reward_input.episode.state,
    "completion_tokens": lambda reward_input: len(reward_input.completion_ids),
    "max_new_tokens": lambda reward_input: reward_input.max_new_tokens,
    "prompts": lambda reward_input: reward_input.row.prompt,
    "completions": _build_trl_completion,
    "completion_ids": lambda reward_input: reward_input.completion_ids.tolist(),
}
SUPPLIED_PARAMETERS = GETTERS.keys() | VERL_BATCH_ARGUMENTS
"""The parameters that do not depend on the row's columns."""


def build_arguments(inputs: Sequence[RewardInput], signature: HandlerSignature, *, transcript: bool) -> Arguments:
    """Return the keyword arguments of one handler call.

    `inputs` is a group for a batched handler, and otherwise has one item. With `transcript`, the response parameters
    receive all messages after the prompt.
    """
    getters = _select_getters(signature, transcript)
    if signature.convention is CallingConvention.TRL:
        return _build_trl_arguments(inputs, signature, getters)
    if signature.convention is CallingConvention.VERL_BATCH:
        getters = getters | {plural: getters[plural.removesuffix("s")] for plural in VERL_BATCH_ARGUMENTS}
        names = (getters.keys() & signature.parameters).union(VERL_BATCH_ARGUMENTS)
        return {name: [getters[name](reward_input) for reward_input in inputs] for name in names}
    (reward_input,) = inputs
    if signature.convention is CallingConvention.VERL_POSITIONAL:
        return {name: getters[name](reward_input) for name in VERL_ARGUMENTS}
    sources = {name: signature.aliases.get(name, name) for name in signature.parameters}
    if signature.convention is CallingConvention.VERL and signature.accepts_kwargs:
        sources |= {name: name for name in VERL_ARGUMENTS}
    return {name: getters[source](reward_input) for name, source in sources.items() if source in getters}


def _select_getters(signature: HandlerSignature, transcript: bool) -> Getters:
    getters = GETTERS
    if signature.convention.is_verl:
        getters = getters | {"extra_info": _build_verl_extra_info}
    if signature.reads_think_tags:
        getters = getters | {"response": _get_tagged_response}
    if transcript:
        getters = getters | dict.fromkeys(("response", "solution_str", "predict_str"), _render_transcript)
    return getters


def _build_trl_arguments(inputs: Sequence[RewardInput], signature: HandlerSignature, getters: Getters) -> Arguments:
    first_input = inputs[0]
    columns = {
        name: [reward_input.row.columns.get(name) for reward_input in inputs]
        for name in first_input.row.columns
        if name != "prompt"
    }
    computed_names = [name for name in signature.parameters if name in getters and name not in columns] + list(
        TRL_PARAMETERS
    )
    arguments: Arguments = columns | {
        name: [getters[name](reward_input) for reward_input in inputs] for name in computed_names
    }
    arguments["trainer_state"] = SimpleNamespace(global_step=first_input.step, max_steps=first_input.steps)
    # The handler's process counts the episodes by `completions`, so it is always sent.
    return {
        name: value
        for name, value in arguments.items()
        if signature.accepts_kwargs or name in (*signature.parameters, "completions")
    }
