"""Splitting of a completion's text into reasoning, answer and tool calls, in one left-to-right pass."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from grpojob.tokenization.tool_parser import ToolCallParser


class ReasoningFormat(NamedTuple):
    """The delimiters of one model family's reasoning. All but `marker` are regular expressions."""

    marker: str
    """A literal whose presence in a chat template or a vocabulary selects this format."""
    opener: str
    closer: str
    header: str | None = None
    """The markup before or after the text of any channel, if the format has channels."""

    @classmethod
    def from_tags(cls, opener: str, closer: str) -> Self:
        """Build the format of reasoning between the literal tags `opener` and `closer`."""
        return cls(marker=closer, opener=re.escape(opener), closer=re.escape(closer))


_THINK_TAGS = ReasoningFormat.from_tags("<think>", "</think>")
_FORMATS = (
    ReasoningFormat.from_tags("[THINK]", "[/THINK]"),  # Mistral
    ReasoningFormat.from_tags("<seed:think>", "</seed:think>"),  # Seed-OSS
    ReasoningFormat.from_tags("<|START_THINKING|>", "<|END_THINKING|>"),  # Command A
    ReasoningFormat("<|channel>", r"<\|channel>(?:thought)?", r"<channel\|>"),  # Gemma 4
    ReasoningFormat(  # gpt-oss
        "<|channel|>",
        r"<\|channel\|>analysis(?! to=functions)(?:[^<]{0,80}<\|message\|>)?",
        r"<\|end\|>|(?=<\|start\|>|<\|channel\|>final)",
        r"<\|(?:start|channel|constrain)\|>[^<]{0,80}|<\|(?:message|end|return)\|>",
    ),
    ReasoningFormat(  # Muse
        "<|eom|>",
        r" ?to=self<\|message\|>",
        r"<\|eom\|>",
        r"<\|start\|>[^<]{0,80}| ?to=[\w.-]{1,80}(?=<\|message\|>)|<\|(?:message|eom)\|>",
    ),
    ReasoningFormat(  # Inkling
        "<|content_thinking|>",
        r"<\|content_thinking\|>",
        r"<\|end_message\|>",
        r"<\|(?:message_model|content_text|end_message)\|>",
    ),
)


def select_reasoning_formats(source: str) -> list[ReasoningFormat]:
    """Return the formats that `source` mentions, and think tags, which a prompt can request from any model."""
    return [_THINK_TAGS, *(candidate for candidate in _FORMATS if candidate.marker in source)]


@dataclass
class CompletionParts:
    """The fragments of a completion by kind, each in the order of generation."""

    reasoning: list[str] = field(default_factory=list)
    answer: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)


class CompletionSplitter:
    """Splits completions at the delimiters of the reasoning `formats`."""

    def __init__(self, formats: Sequence[ReasoningFormat]) -> None:
        self._openers = [re.compile(candidate.opener) for candidate in formats]
        self._closers = [re.compile(candidate.closer) for candidate in formats]
        # A model may omit an opening tag. A channel's closer also ends other channels, so it does not imply reasoning.
        tag_closers = [candidate.closer for candidate in formats if not candidate.header]
        # Without capture groups, `re` can scan for the possible first characters.
        self._delimiters = "|".join([*(candidate.opener for candidate in formats), *tag_closers])
        self._headers = re.compile("|".join(candidate.header for candidate in formats if candidate.header) or r"\A(?!)")

    def find_open_block(self, prompt_suffix: str, min_end: int = 0) -> int | None:
        """Return the index of the format whose block `prompt_suffix` leaves open, possibly with prefilled lines.

        An opener that ends at or before the index `min_end` is ignored.
        """
        for index, (opener, closer) in enumerate(zip(self._openers, self._closers, strict=True)):
            for opening in opener.finditer(prompt_suffix):
                prefill = prompt_suffix[opening.end() :]
                is_open = not prefill.strip() or (prefill.startswith("\n") and not closer.search(prefill))
                if is_open and opening.end() > min_end:
                    return index
        return None

    def split(
        self,
        text: str,
        open_block: int | None = None,
        *,
        finished: bool = True,
        tool_parser: ToolCallParser | None = None,
    ) -> CompletionParts:
        """Split `text`. A completion with unterminated reasoning has no answer and no calls.

        `open_block` is from `find_open_block`. `finished` is false for a truncated completion.
        """
        delimiters = re.compile("|".join([self._delimiters, *([tool_parser.opener] if tool_parser else [])]), re.DOTALL)
        parts = CompletionParts()
        start = 0  # of the answer fragment that is not yet in `parts`
        position = 0  # of the next search
        unclosed_blocks: set[int] = set()
        while True:
            if open_block is not None:
                if not (closing := self._closers[open_block].search(text, position)):
                    return CompletionParts(reasoning=[*parts.reasoning, text[position:]])
                parts.reasoning.append(text[position : closing.start()])
                start = position = closing.end()
                open_block = None
            if not (match := delimiters.search(text, position)):
                break
            position = match.end()
            block = _find_matching_index(self._openers, match)
            if block is not None:
                may_be_mention = finished and _is_inside_sentence(text, start, match.start())
                if may_be_mention and (block in unclosed_blocks or not self._closers[block].search(text, position)):
                    unclosed_blocks.add(block)  # the answer only mentions the tag
                    continue
                parts.answer.append(text[start : match.start()])
                open_block = block
            elif tool_parser and _find_matching_index(self._closers, match) is None:
                parts.answer.append(text[start : match.start()])
                calls, position = tool_parser.parse_calls(match)
                parts.calls += calls
                start = position
            elif not parts.reasoning:
                parts = CompletionParts(reasoning=[text[: match.start()]])
                start = position
        parts.answer = [self._headers.sub("", fragment) for fragment in [*parts.answer, text[start:]]]
        return parts


def _find_matching_index(patterns: list[re.Pattern[str]], match: re.Match[str]) -> int | None:
    """Return the index of the first pattern that consumes text at the start of `match`."""
    for index, pattern in enumerate(patterns):
        if (found := pattern.match(match.string, match.start())) and found[0]:
            return index
    return None


def _is_inside_sentence(text: str, start: int, index: int) -> bool:
    """Check whether words precede `index` on its line, after `start`."""
    line = text[max(start, index - 80) : index].rpartition("\n")[2]
    return bool(line.strip()) and "<|" not in line


def join_fragments(fragments: list[str]) -> str:
    """Strip `fragments`, and join the non-empty ones with newlines."""
    return "\n".join(filter(None, map(str.strip, fragments)))


def split_reasoning(text: str) -> tuple[str, str]:
    """Return the reasoning and the answer of a completion whose tokens and prompt are unknown."""
    parts = CompletionSplitter(select_reasoning_formats(text)).split(text)
    return join_fragments(parts.reasoning), join_fragments(parts.answer) if parts.reasoning else "".join(parts.answer)
