"""The data that flows from the engines through the judgers to the trainer."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from grpojob_api.enums import Outcome, StopReason
from grpojob_api.spec.sampling import SamplingSpec

type Tokens = NDArray[np.int32]
type Message = dict[str, Any]
type Record = dict[str, Any]
"""A JSON object in a run file."""


class SamplingSemantics(NamedTuple):
    """The points on which engines interpret the same sampling settings differently. The defaults are vLLM's."""

    penalizes_prompt: bool = True
    """Whether the repetition penalty counts the prompt's tokens."""
    top_p_after_top_k: bool = True
    """Whether top-p applies to the probabilities renormalized over the top-k tokens."""
    logprobs_after_truncation: bool = True
    """Whether the reported logprobs are renormalized over the tokens that top-k and top-p keep."""


class Distribution(NamedTuple):
    """The settings that the trainer needs to recompute an engine's logprobs from the model's logits."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    semantics: SamplingSemantics = SamplingSemantics()

    @classmethod
    def from_sampling(cls, sampling: SamplingSpec, semantics: SamplingSemantics) -> "Distribution":
        """Return the distribution that an engine with `semantics` samples from under `sampling`."""
        return cls(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            repetition_penalty=sampling.repetition_penalty,
            semantics=semantics,
        )

    @property
    def has_truncation(self) -> bool:
        """Whether top-k or top-p is enabled."""
        return self.top_k > 0 or self.top_p < 1

    @property
    def has_penalty(self) -> bool:
        """Whether the repetition penalty is enabled."""
        return self.repetition_penalty != 1


@dataclass(frozen=True)
class Images:
    """A prompt's images. The processor expands each placeholder of the chat template to many image tokens."""

    files: tuple[bytes, ...]
    text: str
    """The rendered prompt."""
    unexpanded_tokens: tuple[int, ...]
    """The prompt's tokens through the last image, with placeholders."""
    expanded_tokens: tuple[int, ...]
    """The same prefix, with each placeholder expanded."""

    def expand(self, tokens: Tokens) -> Tokens:
        """Expand the placeholders. Raise `ValueError` unless `tokens` starts with `unexpanded_tokens`."""
        prefix_length = len(self.unexpanded_tokens)
        if tuple(tokens[:prefix_length].tolist()) != self.unexpanded_tokens:
            raise ValueError("the messages up to the last image have changed")
        return np.concatenate([np.array(self.expanded_tokens, np.int32), tokens[prefix_length:]])

    def collapse(self, tokens: Tokens) -> list[int]:
        """Invert `expand`, for an engine that expands the placeholders itself."""
        return [*self.unexpanded_tokens, *tokens[len(self.expanded_tokens) :].tolist()]


@dataclass(frozen=True)
class Span:
    """A range of tokens that one engine request sampled, with one distribution and one weight version."""

    start: int
    """The index of the first token in its segment."""
    logprobs: NDArray[np.float32]
    distribution: Distribution
    version: int
    """The weight version: the number of steps that had finished."""

    @property
    def stop(self) -> int:
        """The index after the last token."""
        return self.start + len(self.logprobs)


@dataclass(frozen=True)
class Segment:
    """A token sequence exactly as the engines received and produced it. It is never tokenized again."""

    tokens: Tokens
    spans: list[Span]
    images: Images | None = None


@dataclass(frozen=True)
class Trajectory:
    """The part of a scored episode that the trainer needs."""

    segments: list[Segment]
    advantage: float


@dataclass(frozen=True)
class Judgement:
    """One judger's result for one episode."""

    outcome: Outcome
    score: float | None = None
    error: str | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    is_caused_by_response: bool = False
    """The handler works, but reproducibly fails on this response, which therefore ranks last in its group."""


@dataclass
class Episode:
    """One rollout of one prompt, with its scores. The reward manager and the collector fill in the latter."""

    group: int
    """The id of its row."""
    messages: list[Message]
    response: str
    """The answer alone: no reasoning, tool calls or control tokens. It is empty if the reasoning never ended."""
    stop_reason: StopReason
    segments: list[Segment]
    turn_count: int = 1
    tool_timeouts: int = 0
    tool_seconds: list[float] = field(default_factory=list)
    state: dict[str, Any] = field(default_factory=dict)
    """The values that its tools have stored."""
    error: str | None = None
    judgements: dict[str, Judgement] = field(default_factory=dict)
    judger_seconds: dict[str, float] = field(default_factory=dict)
    reward: float | None = None
    advantage: float = 0.0
    reasoning: str = ""
    """The reasoning of the last completion, without its delimiters."""
    raw_response: str = ""
    """The last completion as verl and TRL decode it: with reasoning, without special tokens. Default: `response`."""
    raw_completion: str = ""
    """All turns and tool results after the prompt, as verl decodes them, for an agent whose last turn is judged."""

    def __post_init__(self) -> None:
        self.raw_response = self.raw_response or self.response

    def set_response(self, answer: str) -> None:
        """Make `answer`, which the agent submitted, the text to judge instead of the last completion."""
        self.response = self.raw_response = answer

    @property
    def completion_ids(self) -> Tokens:
        """The sampled tokens of all turns, concatenated."""
        sampled = (segment.tokens[span.start : span.stop] for segment in self.segments for span in segment.spans)
        return np.concatenate([np.empty(0, np.int32), *sampled])

    @property
    def fork_count(self) -> int:
        """The number of times that the history was rewritten, each of which started a new segment."""
        return max(len(self.segments) - 1, 0)


def count_sampled_tokens(segments: list[Segment]) -> int:
    """Return the number of tokens in `segments` that the model generated."""
    return sum(len(span.logprobs) for segment in segments for span in segment.spans)
