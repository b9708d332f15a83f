"""Real chat templates on a byte tokenizer: reasoning, answers, tool calls and the checks at load."""

import json
import time
from contextlib import suppress
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpojob.agent.conversation import EpisodeTerminated
from grpojob.data.loader import PromptLoader
from grpojob.errors import UserError
from grpojob.tokenization.chat_template import ChatTemplateError, build_call
from grpojob.tokenization.control_tokens import compile_literals
from grpojob.tokenization.reasoning import split_reasoning
from grpojob.tokenization.template_loader import load_template_and_parser
from grpojob.tokenization.tool_parser import MALFORMED
from tests.utils import tiny_models
from tests.utils.chat_templates import TEMPLATE_FAMILIES
from tests.utils.template_sweep import TOOLS, ScriptedConversation, build_model, check_template, read_template

QUESTION = [{"role": "user", "content": "What is it?"}]
# One template for each tool format. tests/e2e/test_templates.py runs them all.
NATIVE_TEMPLATES = [
    *("deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash", "gemma4", "glm4moe", "gptoss", "inkling", "lfm2_2_5_v3"),
    *("llama3_1", "minicpm5", "mistral_large_4", "mistral_nemo", "muse_spark", "olmo3_instruct", "qwen3"),
    "qwen3_5_think",
]
TEXT_TOOL_TEMPLATES = ["gemma", "idefics3", "lfm2_2_5", "phi3"]


@cache
def load_template(name, has_agent=False):
    return load_template_and_parser(build_model(read_template(name), ["<think>", "</think>"]), {}, has_agent=has_agent)


def run_episode(template, parser, sampled, messages=QUESTION, tools=()):
    script = ScriptedConversation(template, parser, messages, tools)
    with suppress(EpisodeTerminated):
        script.generate_turn(messages, sampled)
    return script.conversation.episode


def encode_text(template, text):
    return template.encode([text], is_full_prompt=False)[0].tolist()


def encode_as_bytes(template, text):
    return template.model.tokenizer.convert_tokens_to_ids(list(text))


@pytest.mark.parametrize("name", NATIVE_TEMPLATES + TEXT_TOOL_TEMPLATES)
def test_conversation_matches_the_template_rendering(name):
    assert check_template(name) == (name in NATIVE_TEMPLATES)


@pytest.mark.parametrize(
    ("name", "sampled", "reasoning", "answer"),
    [
        ("qwen3_5_think", "Maybe \\boxed{12}? No,", "Maybe \\boxed{12}? No,", ""),
        ("qwen3_5_think", "It is \\boxed{12}</s>", "It is \\boxed{12}", ""),
        ("qwen3_5_think", "Hm.\n</think>\n\n12</s>", "Hm.", "12"),
        ("qwen3_5_think", "Hm.</think>Close it with </think>.</s>", "Hm.", "Close it with </think>."),
        ("qwen3_5_think", "Hm.</think>It is 12, because", "Hm.", "It is 12, because"),
        ("qwen3_5_nothink", "12</s>", "", "12"),
        ("deepseek_r1_distill", "Maybe 12", "Maybe 12", ""),
        ("qwen3", "<think>\nMaybe 12", "Maybe 12", ""),
        ("qwen3", "<think>a</think>12. <think>No, 13", "a\nNo, 13", ""),
        ("qwen2_5", "<think>Hm.</think><answer>12</answer></s>", "Hm.", "<answer>12</answer>"),
        ("qwen2_5", "Hm.</think>12</s>", "Hm.", "12"),
        ("qwen2_5", " Use a <think> tag.\n</s>", "", " Use a <think> tag.\n"),
        ("qwen2_5", "[THINK]12</s>", "", "[THINK]12"),
        ("gptoss", TEMPLATE_FAMILIES["gpt-oss"].format_answer("Paris", thought="Not Nice."), "Not Nice.", "Paris"),
        ("gptoss", "<|channel|>analysis<|message|>Paris?", "Paris?", ""),
        ("gptoss", "<|channel|>analysis<|message|>Paris?<|end|><|start|>assistant<|channel|>fin", "Paris?", ""),
        ("gptoss", "<|channel|>final<|message|>Paris<|return|>", "", "Paris"),
        ("gemma4", "<|channel>thought\nNot Nice.<channel|>Paris<turn|>", "Not Nice.", "Paris"),
        ("gemma4", "<|channel>thought\nParis?", "Paris?", ""),
        ("gemma4_v7", "Paris<turn|>", "", "Paris"),
        ("mistral_large_4", "[THINK]Not Nice.[/THINK]Paris</s>", "Not Nice.", "Paris"),
        ("muse_spark", " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>12<|eot|>", "Hm.", "12"),
        ("inkling", "<|content_thinking|>Paris?", "Paris?", ""),
    ],
)
def test_completion_is_split_according_to_the_block_that_the_prompt_opened(name, sampled, reasoning, answer):
    episode = run_episode(*load_template(name), sampled)
    assert (episode.reasoning, episode.response) == (reasoning, answer)
    assert (episode.messages[-1].get("reasoning_content", ""), episode.messages[-1]["content"]) == (reasoning, answer)


def test_raw_response_matches_verl_and_trl_decoding():
    assert run_episode(*load_template("qwen3"), "<think>a</think> b<|im_end|>").raw_response == "<think>a</think> b"


@pytest.mark.parametrize("padding", ["", "x" * 300], ids=["tokenizer", "table"])
def test_raw_response_omits_sampled_special_tokens_but_not_their_lookalikes(padding):
    template, parser = load_template("qwen3")
    lookalike_tokens = encode_as_bytes(template, f"{padding}<|im_start|>")
    for tokens in (lookalike_tokens, [*encode_text(template, "<|im_start|>"), *lookalike_tokens]):
        assert run_episode(template, parser, tokens).raw_response == f"{padding}<|im_start|>"


@pytest.mark.parametrize("prompt_suffix", ["<think>", "<think>\nlike this"])
def test_think_tag_in_user_message_does_not_open_reasoning(prompt_suffix):
    messages = [{"role": "user", "content": f"Begin with {prompt_suffix}"}]
    assert run_episode(*load_template("qwen2_5"), "12</s>", messages).response == "12"


@pytest.mark.parametrize("prompt_suffix", ["<think>", "<think>\nOkay, so"])
def test_text_prompt_can_open_reasoning(prompt_suffix):
    template, parser = load_template_and_parser(build_model(read_template("qwen2_5")), {}, "none")
    assert (
        run_episode(template, parser, " 12", [{"role": "user", "content": f"Assistant: {prompt_suffix}"}]).response
        == ""
    )


def test_delimiter_of_ordinary_tokens_is_text():
    template, parser = load_template("qwen3_5_think")
    episode = run_episode(template, parser, encode_as_bytes(template, "</think>12"))
    assert (episode.reasoning, episode.response) == ("</think>12", "")
    template, parser = load_template("gemma4")
    tokens = [
        *encode_text(template, "<|channel>thought\n"),
        *encode_as_bytes(template, "<channel|>"),
        *encode_text(template, "<channel|>a"),
    ]
    episode = run_episode(template, parser, tokens)
    assert (episode.reasoning, episode.response) == ("<channel|>", "a")


@settings(max_examples=50, derandomize=True, database=None)
@given(st.lists(st.text("<a|", max_size=4), max_size=8), st.text("<a|", max_size=6))
def test_compile_literals_matches_the_longest_literal(literals, text):
    match = compile_literals(literals).match(text)
    assert (match and match[0]) == max(filter(text.startswith, filter(None, literals)), key=len, default=None)


def test_think_tags_of_ordinary_tokens_delimit_if_no_control_token_is_sampled():
    template, parser = load_template("qwen2_5")
    assert run_episode(template, parser, encode_as_bytes(template, "<think>11</think>12")).response == "12"


def test_reasoning_tags_are_detected_in_an_unknown_template():
    source = (
        "{% for m in messages %}{{ m.role }}: {% if m.reasoning %}<plan>{{ m.reasoning }}</plan>{% endif %}"
        "{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}assistant: <plan>{% endif %}"
    )
    template, parser = load_template_and_parser(build_model(source), {})
    assert [run_episode(template, parser, text).response for text in ("11", "11</plan>12")] == ["", "12"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" 12\n", ("", " 12\n")),
        ("<think>11</think>\n12", ("11", "12")),
        ("<think>11", ("11", "")),
        (TEMPLATE_FAMILIES["gpt-oss"].format_answer("12", thought="11"), ("11", "12")),
    ],
)
def test_split_reasoning_splits_text_without_tokens(text, expected):
    assert split_reasoning(text) == expected


_FRAGMENTS = [*"ab \n\t\r\"'\\{}[](),:;=<>&é0", "null", "None", "</think>", "</tool_call>", "\\n", "```"]


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(NATIVE_TEMPLATES), st.lists(st.sampled_from(_FRAGMENTS), max_size=12).map("".join))
def test_any_string_argument_round_trips(name, text):
    template, parser = load_template(name, has_agent=True)
    call = build_call("call00000", "run_code", s00=text, text="last")
    message = {"role": "assistant", "content": "", "tool_calls": [call]}
    prefix, _, suffix = (
        template.render([*QUESTION, message], TOOLS, add_generation_prompt=False).partition("it?")[2].rpartition("last")
    )
    terminator = template.find_terminator(suffix, has_calls=True)
    completion = prefix + "last" + suffix[: terminator.start() if terminator else None]
    assert parser.parse_text(completion, TOOLS)["tool_calls"] == [call]


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "array"}, "[1, True, None, {'k': 'v'}]", [1, True, None, {"k": "v"}]),
        ({"type": "boolean"}, "False", False),
        ({"type": "integer"}, "many", "many"),
        ({"$ref": "#/$defs/Point"}, '{"x": 1}', {"x": 1}),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": ["integer", "string"]}, "007", "007"),
        ({}, "1.50", "1.50"),
    ],
)
def test_unquoted_argument_is_cast_by_the_schema(schema, text, expected):
    parameters = {"properties": {"a": schema}, "$defs": {"Point": {"type": "object"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    completion = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    (call,) = load_template("qwen3_5_think", has_agent=True)[1].parse_text(completion, tools)["tool_calls"]
    assert call["function"]["arguments"] == {"a": expected}


@pytest.mark.parametrize(
    ("name", "malformed", "valid"),
    [
        (
            "qwen3",
            '<tool_call>{"name": "f", "arguments": {"a": "x}}</tool_call>',
            '<tool_call>{"name": "g"}</tool_call>',
        ),
        ("glm4moe", "<tool_call>f<arg_key>a</arg_key>x</tool_call>", "<tool_call>g</tool_call>"),
        ("gemma4", "<|tool_call>call:f{a:x y}<tool_call|>", "<|tool_call>call:g{}<tool_call|>"),
        ("mistral_large_4", '[TOOL_CALLS]f[ARGS]{"a": ', "[TOOL_CALLS]g[ARGS]{}"),
        ("olmo3_instruct", "<function_calls>f(1)</function_calls>", "<function_calls>g()</function_calls>"),
    ],
)
def test_malformed_call_does_not_affect_the_next_call(name, malformed, valid):
    first, second = load_template(name, has_agent=True)[1].parse_text(malformed + valid, [])["tool_calls"]
    assert (list(first["function"]["arguments"]), second["function"]) == ([MALFORMED], {"name": "g", "arguments": {}})


@pytest.mark.parametrize(
    "unit", ["<tool_call><function=f><parameter=a>", "<tool_call></function>", "a <think> ", "</think>", " ", "<"]
)
def test_repetitive_completion_is_parsed_within_a_second(unit):
    parser, start_time = load_template("qwen3_5_think", has_agent=True)[1], time.process_time()
    parser.parse_text(unit * (20_000 // len(unit)), [])
    assert time.process_time() - start_time < 1


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "deepseekv3", "smollm2"])
def test_arguments_as_json_text_render_like_an_object(name):
    template, _ = load_template(name)
    call = build_call("call00000", "f", text='é "a"')
    as_text = call | {"function": {"name": "f", "arguments": json.dumps(call["function"]["arguments"])}}
    first, second = (
        template.render([*QUESTION, {"role": "assistant", "content": None, "tool_calls": [variant]}], [])
        for variant in (call, as_text)
    )
    assert first == second and "é" in first


def test_tools_are_described_without_an_agent_if_the_template_ignores_them():
    assert "DESCRIPTION" in load_template("smollm2")[0].render(QUESTION, TOOLS)


@pytest.mark.parametrize(
    ("stop_token", "expected"),
    [("<|observation|>", "\n<tool_response>"), ("</s>", "<|observation|>\n<tool_response>")],
)
def test_turn_suffix_keeps_the_token_that_opens_the_next_message(stop_token, expected):
    template, _ = load_template("glm4moe", has_agent=True)
    message = {"role": "assistant", "content": "", "tool_calls": [build_call("call00000", "f")]}
    (last_token,) = encode_text(template, stop_token)
    suffix_tokens = template.encode_turn_suffix(message, [{"role": "tool", "content": "5"}], [], last_token=last_token)
    assert template.model.decode(suffix_tokens) == f"{expected}\n5\n</tool_response><|assistant|>"


def test_tokenizer_response_template_is_used_if_it_round_trips():
    model = build_model(read_template("qwen3").replace("tool_call>", "action>"))
    assert not load_template_and_parser(model, {}, has_agent=True)[0].mode.tool_roles
    field = {"open": "<action>", "close": "</action>", "content": "json", "repeats": True}
    model.tokenizer.response_template = {"fields": {"tool_calls": field}}
    assert load_template_and_parser(model, {}, has_agent=True)[0].mode.tool_roles


def test_agent_is_rejected_if_the_template_drops_history():
    with pytest.raises(UserError, match=r"cannot render a multi-turn conversation.*model\.chatTemplate"):
        load_template_and_parser(build_model("{{ messages[-1].content }}"), {}, has_agent=True)


@pytest.mark.parametrize(
    "name", ["qwen3", "llama3_1", "gemma", "mistral", "deepseek_r1_distill", "gptoss", "tinyllama"]
)
def test_already_templated_prompt_is_rejected(name):
    template, _ = load_template(name)
    templated = template.render(QUESTION, [])
    for prompt in (templated, templated.removeprefix("<s>"), "Be brief. " + templated):
        with pytest.raises(ChatTemplateError, match=r"model\.chatTemplate: none"):
            template.check_not_templated(prompt)
    template.check_not_templated("What do <|im_start|> and [INST] mean? Reply in\n<think> tags.\nassistant:")


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return TEMPLATE_FAMILIES["qwen3"].save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def render_first_prompt(model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def render(prompt, **model):
        tiny_models.write_jsonl(tmp_path / "train.jsonl", [{"prompt": prompt}])
        loader = PromptLoader(tiny_models.build_spec(model={"name": str(model_directory)} | model), [])
        return loader.model.decode(loader.first_prompt.tokens)

    return render


def test_chat_template_none_sends_a_templated_prompt_once(render_first_prompt):
    prompt = "<s><|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    with pytest.raises(UserError, match=r"line 1.*model\.chatTemplate: none"):
        render_first_prompt(prompt)
    assert render_first_prompt(prompt, chatTemplate="none") == prompt


def test_chat_template_file_overrides_the_tokenizer_template(render_first_prompt, tmp_path):
    (tmp_path / "custom.jinja").write_text("{% for message in messages %}Q: {{ message.content }}{% endfor %} A:")
    assert render_first_prompt("Hi", chatTemplate="custom.jinja") == "Q: Hi A:"
    with pytest.raises(UserError, match=r"model\.chatTemplate: cannot read.*absent\.jinja"):
        render_first_prompt("Hi", chatTemplate="absent.jinja")
    (tmp_path / "malformed.jinja").write_text("{% for message in messages %}")
    with pytest.raises(UserError, match=r"model\.chatTemplate: malformed\.jinja, line 1"):
        render_first_prompt("Hi", chatTemplate="malformed.jinja")
