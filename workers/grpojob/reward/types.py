"""The inputs, signatures and results of reward handlers."""

from dataclasses import dataclass
from enum import Enum, auto
from fnmatch import fnmatchcase
from typing import Any

from grpojob.data.schema import Row
from grpojob.process_pool.types import CallFailure
from grpojob.types import Episode, Judgement, Tokens
from grpojob_api.spec.judgers import JudgerSpec


@dataclass(frozen=True)
class RewardInput:
    """The data from which a handler's arguments for one episode are built."""

    row: Row
    episode: Episode
    completion_ids: Tokens
    max_new_tokens: int
    step: int = 0
    """The number of finished steps, as in TRL's `global_step`."""
    steps: int = 0
    """The total number of steps, as in TRL's `max_steps`."""


class CallingConvention(Enum):
    """The framework whose argument names and batching a handler follows."""

    PLAIN = auto()
    TRL = auto()
    VERL = auto()
    VERL_BATCH = auto()
    VERL_POSITIONAL = auto()

    @property
    def is_verl(self) -> bool:
        """Whether one of verl's reward managers calls handlers this way."""
        return self not in (CallingConvention.PLAIN, CallingConvention.TRL)


@dataclass(frozen=True)
class HandlerSignature:
    """What the driver needs to know about a handler to build its arguments."""

    parameters: tuple[str, ...]
    """The named parameters that no option binds."""
    required_parameters: frozenset[str]
    """The standard names of the parameters that have no default."""
    accepts_kwargs: bool
    convention: CallingConvention
    is_async: bool
    aliases: dict[str, str]
    """The standard name of each parameter that has a different one."""
    reads_think_tags: bool
    """Whether it searches `response` for think tags, which the answer alone does not have."""

    @property
    def is_batched(self) -> bool:
        """Whether one call scores a whole group."""
        return self.convention in (CallingConvention.TRL, CallingConvention.VERL_BATCH)


type Arguments = dict[str, Any]
type HandlerResult = list[Judgement] | CallFailure
"""One judgement for each episode that the arguments describe, or the failure of the whole call."""


def covers_data_source(judger: JudgerSpec, data_source: str | None) -> bool:
    """Return whether `judger` scores the rows of `data_source`. Without `dataSources`, it scores all rows."""
    patterns = judger.data_sources
    return not patterns or any(fnmatchcase(data_source or "", pattern) for pattern in patterns)
