"""The `rollout.agent` section of the spec."""

from typing import Annotated, Any

from pydantic import Field

from grpojob_api.base import Schema
from grpojob_api.spec.fields import Count, NonEmptyString, PythonReference, Seconds, Url


class ToolSpec(Schema):
    """One tool that the model can call."""

    python: PythonReference
    """A function or a verl `BaseTool` class, as `file.py:name` or `package.module:name`."""
    config: dict[str, Any] = {}
    """The `config` argument of a verl tool."""
    tool_schema: dict[str, Any] | None = None
    """The `tool_schema` argument of a verl tool that does not generate its own schema."""


class ContextSpec(Schema):
    """The truncation of the conversation history in the model's context."""

    keep_turns: Count | None = None
    """Number of most recent turns that stay in the context, in addition to the prompt. Unset: all turns."""
    keep_observations: Count | None = None
    """Number of most recent turns that keep their tool results; older results become a placeholder. Unset: all."""


class GymSpec(Schema):
    """A NeMo Gym environment."""

    url: Url
    """URL of a NeMo Gym resources server, which executes the tools that each row lists."""


class AgentSpec(Schema):
    """Multi-turn episodes with tool calls."""

    tools: list[ToolSpec] = Field([], max_length=256)
    """Tools that the model can call."""
    done_tools: list[Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")]] = []
    """Tools that end the episode; the call's argument is scored. One that is not in `tools` takes an `answer`."""
    gym: GymSpec | None = None
    """An environment that is served over HTTP."""
    python: PythonReference | None = None
    """A custom async agent loop that replaces the built-in one, as `file.py:name` or `package.module:name`."""
    max_steps: Count = 50
    """Maximum number of model turns per episode."""
    max_time_seconds: Seconds = 1800
    """Timeout for one episode."""
    continue_if_not_tool_call: bool = False
    """With `doneTools`, after a turn without a tool call: true sends `nudge` and continues; false ends the episode."""
    nudge: NonEmptyString = "Continue."
    """The continuation prompt: the user message that follows a turn without a tool call."""
    max_observation_tokens: Count = 2048
    """Maximum tokens per tool result. A longer result is truncated and marked as truncated."""
    tool_timeout_seconds: Seconds = 60
    """Timeout for one tool call. On expiry the call is cancelled, and the model receives an error message."""
    tool_processes: int = Field(8, ge=1, le=1024)
    """Maximum concurrent calls of synchronous tools, each in its own process. Async tools share one more process."""
    tool_memory_mib: Count = 4096
    """Maximum memory growth of a tool process after it has loaded, in MiB. Linux only."""
    context: ContextSpec | None = None
    """Truncation of the history in the model's context. Requires `enforceMonotonicity: false`."""
