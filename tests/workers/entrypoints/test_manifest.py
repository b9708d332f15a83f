import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpojob.entrypoints.manifest import load_manifest
from grpojob.errors import UserError
from grpojob.utils.yaml_loader import parse_yaml

MANIFEST = """\
apiVersion: grpojob.dev/v1alpha1
kind: GRPOJob
metadata: {name: sums}
spec:
  model: {name: modèle}
  data:
    train: &rows {path: train.jsonl}
    eval: *rows
  judgers:
    - {name: right, handler: {builtin: gsm8k}}
  trainer: {learningRate: 1e-5}
"""
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.fixture
def load_content(tmp_path):
    def write_and_load(content, *overrides):
        (tmp_path / "job.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_manifest(tmp_path / "job.yaml", overrides)

    return write_and_load


@pytest.mark.parametrize(
    "content",
    [
        MANIFEST.replace("\n", "\r\n"),
        MANIFEST.encode("utf-8-sig"),
        MANIFEST.encode("utf-16"),
        f"---\n{MANIFEST}---\n",
        f"kind: ConfigMap\n---\n{MANIFEST}",
        f"{MANIFEST}  rollout:\n",
        f"{MANIFEST}status: {{phase: Running}}\n",
    ],
)
def test_encodings_and_extra_documents_load_the_same_spec(load_content, content):
    spec = load_content(content).spec
    assert spec == load_content(MANIFEST).spec
    assert (spec.model.name, spec.trainer.learning_rate) == ("modèle", 1e-5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "should contain one GRPOJob, but contains 0"),
        (f"{MANIFEST}---\n{MANIFEST}", "contains 2"),
        (f"{MANIFEST}  trainer: {{}}\n", "line 12: found duplicate key"),
        (f"{MANIFEST}\tseed: 1\n", "line 12"),
        (MANIFEST.encode("latin-1"), "not valid YAML"),
        (MANIFEST.replace("sums", "My_Job"), "metadata.name"),
        (MANIFEST.replace("1e-5", ".nan"), "learningRate: should be a finite number"),
        ("a: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        pytest.param("[" * 5000, "nest", id="nesting"),
        pytest.param("- " * 5000, "nested over 64 levels", id="block nesting"),
        pytest.param("a: &a [*a]", "names no earlier node", id="recursion"),
        pytest.param("a: {<<: {b: 1, b: 2}}", "found duplicate key", id="merged duplicate"),
        pytest.param(ALIAS_BOMB, "expands to over", id="aliases"),
        pytest.param("#" * (4 << 20), "too large", id="size"),
    ],
)
def test_invalid_manifest_error_names_the_cause(load_content, content, message):
    with pytest.raises(UserError, match=message):
        load_content(content)


def test_overrides_set_list_items_and_new_sections_without_changing_aliases(load_content):
    spec = load_content(MANIFEST, "judgers[0].weight=2", "rollout.sampling.topK=5", "data.eval.path=a=b.jsonl").spec
    assert (spec.judgers[0].weight, spec.rollout.sampling.top_k) == (2, 5)
    assert (spec.data.train.path, spec.data.eval.path) == ("train.jsonl", "a=b.jsonl")
    assert load_content(MANIFEST, "data.eval=null").spec.data.eval is None


@pytest.mark.parametrize(
    ("override", "message"),
    [("seed", "expected a path"), ("judgers.3.weight=1", "spec.judgers has no 3"), ("sede=1", "did you mean seed")],
)
def test_invalid_override_error_names_the_cause(load_content, override, message):
    with pytest.raises(UserError, match=message):
        load_content(MANIFEST, override)


@given(st.integers(0, len(MANIFEST)), st.integers(0, 9), st.text("{}[]:,&*!|>'\"#%@`-? \n\tx0.", max_size=5))
def test_mutated_manifest_loads_or_raises_user_error(tmp_path_factory, start, length, replacement):
    path = tmp_path_factory.getbasetemp() / "mutated.yaml"
    path.write_text(MANIFEST[:start] + replacement + MANIFEST[start + length :])
    try:
        outcome = json.dumps(load_manifest(path).to_wire())
    except UserError as error:
        outcome = str(error)
    assert "GRPOJob" in outcome or path.name in outcome


@pytest.mark.parametrize(
    "text",
    [
        "Answer after #### here",
        "# Rules",
        "Note: be brief",
        "[INST] Go",
        '{"answer": 1}',
        "- one\n- two\n",
        "*Bold* & plain",
        "'Tis so",
        '"Hi" # "there"',
        "42",
        "true",
        "a\n---\nb",
        "",
    ],
)
def test_override_of_a_text_field_is_verbatim(load_content, text):
    assert load_content(MANIFEST, f"data.systemPrompt={text}").spec.data.system_prompt == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("5", 5),
        ("false", False),
        ("[a, 1]", ["a", 1]),
        ("{a: 1}", {"a": 1}),
        ('"5"', "5"),
        ('"a\\nb"', "a\nb"),
        ("5 #### 6", "5 #### 6"),
        ("Score: 1, 2", "Score: 1, 2"),
    ],
)
def test_override_of_an_untyped_field_is_yaml_unless_text_would_be_lost(load_content, text, expected):
    assert load_content(MANIFEST, f"rollout.chatTemplateKwargs.x={text}").spec.rollout.chat_template_kwargs == {
        "x": expected
    }


def test_scalars_and_merge_keys_follow_yaml_1_2():
    text = "a: &a {x: no, y: 010, z: 1_000}\nb: &b {<<: *a, z: 1e3}\nc: {<<: [*b, *a], x: 0x10, u: a.py:f, v: 1:30}"
    assert parse_yaml(text, "text")[0]["c"] == {"x": 16, "y": 10, "z": 1000.0, "u": "a.py:f", "v": "1:30"}
