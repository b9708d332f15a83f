"""Runs a conversation on a chat template from TRL's collection, with the template's rendering as the reference."""

import asyncio
import json
import os.path
import re
from types import SimpleNamespace

import numpy as np

from grpojob.agent.conversation import Conversation
from grpojob.rollout.types import Completion
from grpojob.tokenization.chat_template import build_call
from grpojob.tokenization.message_format import TemplateMode
from grpojob.tokenization.model_info import ModelInfo
from grpojob.tokenization.template_loader import load_template_and_parser
from grpojob.types import Distribution, Span
from grpojob_api.enums import StopReason
from tests.utils import tiny_models
from tests.utils.chat_templates import TEMPLATES

TEMPLATE_NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
EDGE_CASE_STRINGS = [
    "",
    "007",
    "true",
    "null",
    '{"a": [1, 2]}',
    '"quoted"',
    "  indented\n\ttabbed\n\n",
    "\nit's a \\n, a \\\\ and a \\u0041",
    "é 漢字 🙂 \x01 a\u2028b",
    "f(x=1), g(y='2')]\n{key:None,other:2}};",
    "<b>a &amp; b</b> ]]> ```",
    "<think>a</think> </tool_call> </parameter> </arg_value> </function> </param> b",
]
_PROPERTIES = {
    f"s{index:02d}": {"type": "string", "description": "Text."} for index in range(len(EDGE_CASE_STRINGS))
} | {
    "count": {"type": "integer", "description": "A number."},
    "flag": {"type": "boolean", "description": "A flag."},
    "options": {"type": "object", "description": "An object."},
    "text": {"type": "string", "description": "Text."},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "DESCRIPTION",
            "parameters": {"type": "object", "properties": _PROPERTIES, "required": []},
        },
    }
    for name in ("run_code", "web-search")
]
_CALLS = [
    build_call("call00000", "run_code", **{f"s{index:02d}": text for index, text in enumerate(EDGE_CASE_STRINGS)}),
    build_call("call00001", "web-search", count=-3, flag=False, options={"a-b": [1.5, None, "x"]}, text="last"),
]
_CONTROL_TOKEN = re.compile(
    r"<[|\uff5c][^<>\s\"']+>|<\w+\|>|<\w+_of_\w+>|</assistant>|\[/?(?:INST|THINK|TOOL_\w+|ARGS)\]|<\|\"\|>"
)
# A template's stop tokens are the first group whose first token it mentions, and the tokenizer's `</s>`.
_STOP_TOKENS = [
    ["<|observation|>", "<|user|>"],
    ["<turn|>", "<|tool_response>"],
    ["<|return|>", "<|call|>"],
    *([token] for token in ("<|im_end|>", "<|eot_id|>", "<|eot|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>")),
    *([token] for token in ("</assistant>", "<|content_model_end_sampling|>", "<|END_OF_TURN_TOKEN|>")),
    ["<\uff5cend▁of▁sentence\uff5c>"],
]


def build_model(source, added_tokens=()):
    """Return a byte-level model with the control tokens of the template `source`."""
    tokenizer = tiny_models.build_tokenizer(source)
    stop_tokens = ["</s>", *next((group for group in _STOP_TOKENS if group[0] in source), [])]
    tokenizer.add_special_tokens({"extra_special_tokens": sorted({*_CONTROL_TOKEN.findall(source), *stop_tokens})})
    tokenizer.add_tokens([*added_tokens])
    return ModelInfo(tokenizer, eos_ids=frozenset(tokenizer.convert_tokens_to_ids(stop_tokens)), context_tokens=None)


def read_template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


class ScriptedConversation:
    """A real `Conversation` whose backend returns the given text or token ids."""

    def __init__(self, template, parser, messages, tools=(), **rollout):
        spec = tiny_models.build_spec(rollout=rollout)
        prompt_loader = SimpleNamespace(
            spec=spec,
            chat_template=template,
            parser=parser,
            model=template.model,
            context_tokens=10**6,
            multimodal_processor=None,
        )
        (tokens,) = template.encode([template.render(messages, [*tools])])
        prompt = SimpleNamespace(
            row=SimpleNamespace(id=0, messages=messages), tools=[*tools], tokens=tokens, images=None
        )
        self._template = template
        self.contexts = []
        self.conversation = Conversation(prompt_loader, self, prompt, spec.rollout.sampling, 0)

    def generate_turn(self, messages, sampled):
        self._tokens = (
            self._template.encode([sampled], is_full_prompt=False)[0] if isinstance(sampled, str) else np.array(sampled)
        )
        return asyncio.run(self.conversation.generate(messages))

    async def generate(self, request):
        self.contexts.append(request.prompt.tolist())
        span = Span(len(request.prompt), np.zeros(len(self._tokens), np.float32), Distribution(), 0)
        reason = StopReason.EOS if self._tokens[-1] in request.stop_ids else StopReason.LENGTH
        return Completion(self._tokens, [span], reason)


def check_template(name):
    """Assert that a conversation round-trips in both monotonicity modes. Return whether the tool format is native."""
    template, parser = load_template_and_parser(build_model(read_template(name)), {}, has_agent=True)
    for is_monotonic in (True, False):
        _check_conversation(template, parser, is_monotonic)
    return template.mode.tool_roles


def _check_conversation(template, parser, is_monotonic):
    messages = [{"role": "system", "content": "SYSTEM"}, {"role": "user", "content": "QUESTION"}]
    script = ScriptedConversation(template, parser, messages, TOOLS, enforceMonotonicity=is_monotonic, agent={})
    batches = [_CALLS] if template.mode.parallel_calls else [[call] for call in _CALLS]
    turns = [
        *(({"content": "", "tool_calls": calls}, [*map(_build_result, calls)]) for calls in batches),
        ({"content": "ANSWER"}, [{"role": "user", "content": "NUDGE"}]),
    ]
    expected_context = _render(template, messages)
    for fields, inputs in turns:
        sampled, suffix = _build_completion_text(template, messages, {"role": "assistant"} | fields, inputs)
        message = script.generate_turn(messages, sampled)
        assert script.contexts[-1] == template.encode([expected_context])[0].tolist()
        expected = (
            {"role": "assistant"} | fields | ({"reasoning_content": "REASONING"} if "REASONING" in sampled else {})
        )
        assert json.dumps(message, sort_keys=True) == json.dumps(expected, sort_keys=True)  # as text, since 0 == False
        messages = [*messages, message, *inputs]
        expected_context = expected_context + sampled + suffix if is_monotonic else _render(template, messages)
    script.generate_turn(messages, "</s>")
    last_context = template.model.decode(script.contexts[-1])
    assert last_context == expected_context
    for text in ("SYSTEM", "DESCRIPTION", "QUESTION", "RESULT0", "RESULT1", "ANSWER", "NUDGE"):
        assert text in last_context
    assert not is_monotonic or script.conversation.episode.fork_count == 0


def _build_result(call):
    name, call_id = call["function"]["name"], call["id"]
    return {"role": "tool", "name": name, "tool_call_id": call_id, "content": f"RESULT{call_id[-1]}"}


def _render(template, messages, add_generation_prompt=True):
    """Use transformers alone for a template that needs no adaptation."""
    if template.mode != TemplateMode():
        return template.render(messages, TOOLS, add_generation_prompt=add_generation_prompt)
    return template.model.tokenizer.apply_chat_template(
        messages, TOOLS, tokenize=False, add_generation_prompt=add_generation_prompt
    )


def _build_completion_text(template, history, message, inputs):
    """Return the text that a model would sample for `message`, and the template's text up to the next turn."""
    question = history[1:2]
    header = _render(template, question).rpartition("QUESTION")[2]
    for candidate in (message | {"reasoning_content": "REASONING"}, message):
        rendered = _render(template, [*question, candidate], add_generation_prompt=False).rpartition("QUESTION")[2]
        if rendered.startswith(header):
            break
    common_prefix = os.path.commonprefix([header, rendered])  # noqa: RUF071
    rendered = rendered[len(re.sub(r"<[^<>]*\Z", "", common_prefix)) :]
    if not common_prefix.endswith(header):  # the template writes an empty think block differently in the history
        rendered = re.sub(r"\A\s*(<think>)?\s*</think>", "", rendered)
    prompt = _render(template, history)
    if re.search(r"(<think>|<\|channel>thought)\s*\Z", prompt):
        closer = "</think>" if prompt.rstrip().endswith(">") else "<channel|>"
        rendered = "REASONING" + closer + re.sub(rf"\A\s*(REASONING\s*)?{re.escape(closer)}", "", rendered)
    stop_tokens = "|".join(re.escape(template.model.decode([token])) for token in template.model.eos_ids)
    last_text = "ANSWER" if message["content"] else "last" if message["tool_calls"][-1] is _CALLS[-1] else "</param> b"
    prefix, _, ending = rendered.rpartition(last_text)
    continued = _render(template, [*question, message, *inputs]).rpartition(last_text)[2]
    # gpt-oss ends its last message with `<|return|>`, and earlier ones with `<|end|>`.
    suffix_start = re.match(r"<\|end\|>", continued) or re.search(stop_tokens, continued)
    stop = re.search(stop_tokens, ending) or suffix_start
    if stop is None:  # llava_next has no terminator
        return prefix + last_text + "</s>", continued
    return prefix + last_text + stop.string[: stop.end()], continued[suffix_start.end() :]
