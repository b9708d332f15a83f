"""Real chat templates, from TRL's collection, on the byte tokenizer."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from tests.utils import tiny_models

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
_HERMES = '<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@dataclass(frozen=True)
class TemplateFamily:
    """A chat template, its control tokens, and format strings for the completions of its models."""

    template: str
    special_tokens: list
    stop_tokens: list
    reasoning_format: str = "<think>\n{}\n</think>\n\n"
    answer_format: str = "{}"
    call_format: str = _HERMES
    has_native_tools: bool = True

    def save(self, directory):
        """Save a tiny model with this family's tokenizer to `directory`, and return that path."""
        tokenizer = tiny_models.build_tokenizer((TEMPLATES / f"{self.template}.jinja").read_text())
        tokenizer.add_special_tokens(
            {"eos_token": self.stop_tokens[0], "extra_special_tokens": self.special_tokens + self.stop_tokens[1:]}
        )
        tokenizer.save_pretrained(directory)
        tiny_models.build_model(
            max_position_embeddings=8192, eos_token_id=tokenizer.convert_tokens_to_ids(self.stop_tokens)
        ).save_pretrained(directory)
        return directory

    def format_answer(self, text, thought=None):
        return (
            (self.reasoning_format.format(thought) if thought else "")
            + self.answer_format.format(text)
            + self.stop_tokens[0]
        )

    def format_tool_call(self, name, arguments, thought=None):
        prefix = self.reasoning_format.format(thought) if thought else ""
        return prefix + self.call_format.format(name=name, arguments=arguments) + self.stop_tokens[-1]


_DEEPSEEK = (["<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"], ["<\uff5cend▁of▁sentence\uff5c>"], "{}\n</think>\n\n")
_DEEPSEEK_CALL = (
    "<|tool▁calls▁begin|><|tool▁call▁begin|>function<|tool▁sep|>{name}\n"
    "```json\n{arguments}\n```<|tool▁call▁end|><|tool▁calls▁end|>"
).replace("|", "\uff5c")
_LLAMA = (["<|start_header_id|>", "<|end_header_id|>"], ["<|eot_id|>"], "")
TEMPLATE_FAMILIES = {
    "qwen3": TemplateFamily("qwen3", ["<|im_start|>"], ["<|im_end|>"]),
    "deepseek-r1": TemplateFamily("deepseekv3", *_DEEPSEEK, call_format=_DEEPSEEK_CALL, has_native_tools=False),
    "deepseek-r1-distill": TemplateFamily("deepseek_r1_distill", *_DEEPSEEK, has_native_tools=False),
    "llama3": TemplateFamily("llama3", *_LLAMA, has_native_tools=False),
    "llama3.1": TemplateFamily("llama3_1", *_LLAMA, call_format='{{"name": "{name}", "parameters": {arguments}}}'),
    "gpt-oss": TemplateFamily(
        "gptoss",
        ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"],
        ["<|return|>", "<|call|>"],
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}",
        "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}",
    ),
    "smollm2": TemplateFamily("smollm2", ["<|im_start|>"], ["<|im_end|>"], "", has_native_tools=False),
}
