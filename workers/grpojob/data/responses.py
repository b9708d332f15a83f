"""Splitting of the responses that `grpojob judge` reads into reasoning and answer."""

from functools import cached_property

from grpojob.data.schema import Row
from grpojob.errors import UserError
from grpojob.tokenization.chat_template import PLACEHOLDER_USER_MESSAGE, ChatTemplate, ChatTemplateError
from grpojob.tokenization.completion_parser import CompletionParser
from grpojob.tokenization.model_info import load_model_info
from grpojob.tokenization.reasoning import split_reasoning
from grpojob.tokenization.template_loader import load_template_and_parser
from grpojob_api.enums import StopReason
from grpojob_api.spec.job import Spec

_TRUNCATION_REASONS = (StopReason.LENGTH, StopReason.CONTEXT_LENGTH, StopReason.REPETITION)


class ResponseSplitter:
    """Splits responses that are available only as text.

    A truncated response is all reasoning if its prompt opened a reasoning block, which depends on the chat template.
    Only that case loads the tokenizer, so judging other responses needs no model files.
    """

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def split(self, response: str, row: Row, stop_reason: StopReason) -> tuple[str, str]:
        """Return the reasoning and the answer. Raise UserError if the prompt of `row` is needed and does not render."""
        if stop_reason not in _TRUNCATION_REASONS:
            return split_reasoning(response)
        template, parser = self._template_and_parser
        messages = row.messages if row.prompt and isinstance(row.prompt, str) else [PLACEHOLDER_USER_MESSAGE]
        try:
            prompt = template.render(messages, [])
        except ChatTemplateError as error:
            raise UserError(f"{row.location}: the chat template cannot render its prompt: {error}") from None
        context, tokens = template.encode([prompt, response.encode(errors="replace").decode()], is_full_prompt=False)
        message = parser.parse(tokens, context, [], finished=False).message
        return message.get("reasoning_content", ""), message["content"]

    @cached_property
    def _template_and_parser(self) -> tuple[ChatTemplate, CompletionParser]:
        model = self._spec.model
        return load_template_and_parser(
            load_model_info(model), self._spec.rollout.chat_template_kwargs, model.chat_template
        )
