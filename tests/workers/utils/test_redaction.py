import json
import time

import pytest

from grpojob.process_pool.limits import sanitize_tool_text
from grpojob.process_pool.user_code import MAX_ERROR_CHARACTERS, format_user_exception
from grpojob.utils import redaction
from grpojob.utils.redaction import ManifestSecrets, find_manifest_secrets, redact_secrets
from tests.utils import tiny_models
from tests.utils.processes import find_free_ports

# Every test credential contains this.
MARKER = "Zq7plant"
LEAKING_SOURCE = """
import os
from pathlib import Path

def build_message():
    return " ".join([os.environ["SERVICE_API_KEY"], os.environ["MY_JUDGE"], Path("credentials.txt").read_text()])

def score(response, label, api_key=None):
    if label != 1:
        return {"score": label, "debug": [build_message()], "api_key": api_key, os.environ["MY_JUDGE"]: 1}
    raise RuntimeError(f"{api_key} {build_message()}")

def fail():
    raise RuntimeError(build_message())

def print_environment():
    return {name: os.environ[name] for name in ("SERVICE_API_KEY", "MY_JUDGE", "DATABASE_URL")}

async def loop(generate, call_tools, messages, row):
    if row["answer"] == 2:
        fail()
    calls = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": {}}}
        for name in ("fail", "print_environment")
    ]
    message = {"role": "assistant", "content": "", "tool_calls": calls}
    await generate([*messages, message, *await call_tools(message)])
"""


@pytest.fixture(autouse=True)
def restore_manifest_secrets():
    yield
    redaction.manifest_secrets.variable_names.clear()
    redaction.manifest_secrets.values.clear()


def test_credentials_appear_in_no_output(project, grpojob, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", f"{MARKER}-environment")
    monkeypatch.setenv("MY_JUDGE", f"{MARKER}-named")
    monkeypatch.setenv("DATABASE_URL", f"postgres://user:{MARKER}-database@db/main")
    (project.directory / "leaking.py").write_text(LEAKING_SOURCE)
    credentials = f"https://u:{MARKER}@host/?key={MARKER} Authorization: Bearer {MARKER} hf_{MARKER * 4}"
    (project.directory / "credentials.txt").write_text(credentials)
    handler = {"python": "leaking.py:score", "token": {"env": "MY_JUDGE"}}
    judgers = [{"name": "leaking", "handler": handler, "options": {"api_key": f"{MARKER}-option"}}]
    tools = [{"python": f"leaking.py:{name}"} for name in ("fail", "print_environment")]
    project.write_manifest(
        judgers=judgers,
        rollout={"groupSize": 2, "agent": {"python": "leaking.py:loop", "tools": tools, "toolProcesses": 1}},
        data={"eval": {"path": "train.jsonl"}},
        trainer={"steps": 1, "promptsPerStep": 7},
        logging={"tensorboard": True},
    )
    outputs = {"run": grpojob("run").output}
    rows = tiny_models.write_jsonl(
        project.directory / "rows.jsonl", [{"response": "a", "answer": label} for label in (0, 1)]
    )
    url = f"http://user:{MARKER}-url@127.0.0.1:{find_free_ports(1)[0]}/v1?api-key={MARKER}-query"
    llm = {"name": "llm", "handler": {"builtin": "llm"}, "options": {"url": url, "model": "m", "rubric": "r"}}
    project.write_manifest(judgers=[*judgers, llm | {"timeoutSeconds": 0.2}])
    outputs["judge"] = grpojob("judge", rows).output
    (project.directory / "leaking.py").write_text(f"{LEAKING_SOURCE}\nfail()")
    outputs["failed run"] = grpojob("run", expected_exit_code=2).output
    for path in project.output_directory.rglob("*"):
        outputs[path.name] = path.read_text(errors="replace") if path.is_file() else ""
    assert [name for name, text in outputs.items() if MARKER in text] == []
    for name in ("judge", "failed run", "step-000001.jsonl", "metrics.jsonl", "eval.jsonl", "run.log"):
        assert "$SERVICE_API_KEY $MY_JUDGE https://u:[redacted]@host/?key=[redacted]" in outputs[name], name
    messages = [
        message for episode in project.read_records("rollouts/step-000001.jsonl") for message in episode["messages"]
    ]
    results = {message["name"]: message["content"] for message in messages if message["role"] == "tool"}
    assert "Bearer [redacted] [redacted]" in results["fail"]
    assert json.loads(results["print_environment"])["DATABASE_URL"] == "postgres://user:[redacted]@db/main"


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("cannot reach redis://:{}@cache:6379/0", "p@ss"),
        ("https://{}@github.com/a/b.git", "a1" * 20),
        ("GET /v1?api-version=2&api_key={}&n=1", "abcdef"),
        ("https://bucket/x?X-Amz-Signature={} failed", "0f" * 32),
        ("{{'Authorization': 'Basic {}', 'Accept': 'text'}}", "dXNlcjpwYXNzd29yZA=="),
        ('{{\\"x-api-key\\": \\"{}\\"}}', "abcdefgh"),
        ("X-Auth-Token: {}", "abc123def"),
        ("Cookie: {}", "session=abc; id=def"),
        ("host=db password={} user=me", "letmein"),
        ("Illegal header value b'Bearer {}'", "abc.def-123"),
        ("Incorrect API key provided: {}.", "sk-proj-" + "aB3" * 12),
        ("Command '['curl', '-u', 'bob:{}', 'host']' returned", "letmein"),
        ("Command '['tool', '--db-password', '{}']' returned", "letmein"),
        ("Command 'tool --token {} run' returned", "letmein"),
        ("({})", "ghp_" + "aB3" * 12),
        ("id {}", "AKIA" + "ABCD" * 4),
        ("{}", "eyJ" + "a" * 12 + ".eyJ" + "b" * 12 + "." + "c" * 20),
        ("key {} end", "-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY-----"),
    ],
)
def test_credential_formats_are_redacted_once(template, secret):
    redacted = redact_secrets(template.format(secret))
    assert redacted == template.format("[redacted]") == redact_secrets(redacted)


def test_ordinary_text_is_unchanged(monkeypatch):
    environment = {
        "MAX_TOKENS": "10000000",
        "PIN_SECRET": "1234",
        "OPENAI_API_KEY": "EMPTY",
        "TOKENIZER_NAME": "Qwen/Qwen3-8B",
        "HF_TOKEN_PATH": "/home/me/token",
        "SHORT_PASSWORD": "abc123",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    text = (
        "10000000 + 1234 is EMPTY for Qwen/Qwen3-8B in /home/me/token, xabc1234; http://host:8000/a@b?page=2&key=a "
        "max_tokens=100000, password: incorrect, the bearer of bad news, task-management-and-scheduling-2, "
        "KeyError: 'api_key', sk-learn-compatible-estimators"
    )
    assert redact_secrets(text) == text
    assert redact_secrets("use abc123.") == "use $SHORT_PASSWORD."


def test_encoded_and_truncated_secrets_are_redacted(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "a/b c\\d+é0123\n")
    assert redact_secrets(r"a%2Fb%20c%5Cd%2B%C3%A90123 a/b c\\d+\u00e90123") == "$DB_PASSWORD $DB_PASSWORD"
    assert "a/b" not in format_user_exception(ValueError("x" * (MAX_ERROR_CHARACTERS - 6) + "a/b c\\d+é0123"))


def test_changes_to_the_environment_and_the_manifest_secrets_take_effect(monkeypatch):
    text = "first-value second-value third-value"
    assert redact_secrets(text) == text
    monkeypatch.setenv("SERVICE_TOKEN", "first-value")
    assert redact_secrets(text) == "$SERVICE_TOKEN second-value third-value"
    monkeypatch.setenv("SERVICE_TOKEN", "second-value")
    assert redact_secrets(text) == "first-value $SERVICE_TOKEN third-value"
    redaction.register_secrets(ManifestSecrets(values={"third-value"}))
    assert redact_secrets(text) == "first-value $SERVICE_TOKEN [redacted]"


def test_tool_result_keeps_a_token_that_is_not_a_job_secret():
    text = '{"access_token": "eyJaaaaaaaaaa.bbbbbbbbbb.cccccccccc"}'
    assert sanitize_tool_text(text) == text


def test_manifest_declares_secrets_in_options_urls_and_pod_variables():
    spec = tiny_models.build_spec(
        pod={"env": [{"name": "LOGIN", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}}]},
        rollout={"token": {"env": "ENGINE", "secret": {"name": "engine-secrets"}}},
        judgers=[
            {
                "name": "one",
                "handler": {"url": "http://judge/?token=in-query"},
                "options": {"headers": {"Authorization": "Bearer in-header"}, "answer_key": "solution"},
            }
        ],
    )
    assert find_manifest_secrets(spec.to_wire()) == ManifestSecrets({"LOGIN", "ENGINE"}, {"in-query", "in-header"})


@pytest.mark.parametrize("unit", ["://a:", "?a", "sk-", "eyJa-", "password", "Bearer a", "cookie:a", " "])
def test_redaction_time_is_linear(unit):
    start_time = time.process_time()
    redact_secrets(unit * (64_000 // len(unit)))
    assert time.process_time() - start_time < 0.5
