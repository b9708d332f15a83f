"""A new user's first commands, and the docs' examples and links."""

import json
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from grpojob.entrypoints import commands
from grpojob.entrypoints.cli import app
from grpojob.errors import UserError
from grpojob.notebook import train
from grpojob_api import framework_fields
from tests.utils import tiny_models


def test_init_writes_a_trainable_job_and_does_not_overwrite_files(tmp_path, tiny_llama, monkeypatch):
    def invoke_cli(*arguments):
        monkeypatch.chdir(tmp_path)
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    assert "grpojob run 'mon modèle/job.yaml'" in invoke_cli("init", "mon modèle").stdout
    result = invoke_cli("run", "mon modèle/job.yaml", f"--set=model.name={tiny_llama}", "--set=trainer.steps=1")
    assert "step 1/1" in result.stdout and (tmp_path / "runs/my-job/model/config.json").exists()
    rows = tiny_models.write_jsonl(
        tmp_path / "rows.jsonl", [{"answer": 12, "response": f"It is {n}."} for n in (12, 112)]
    )
    assert [
        json.loads(line)["reward"] for line in invoke_cli("judge", "mon modèle/job.yaml", str(rows)).stdout.splitlines()
    ] == [1, 0]
    assert "job.yaml exists" in invoke_cli("init", "mon modèle").stderr


@pytest.mark.e2e
def test_python_docs_example_trains_and_accepts_a_tool(tmp_path, tiny_llama, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.search("```python\n(.*?)```", (tiny_models.REPOSITORY_ROOT / "docs/python.md").read_text(), re.DOTALL)[1]
    namespace = {"__name__": "__main__"}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_llama)), namespace)
    assert [line["judgers"]["correct"]["outcomes"] for line in namespace["run"].metrics] == [{"ok": 32}] * 3
    assert (namespace["run"].model / "config.json").exists()

    def double(number: int) -> int:
        """Return twice the number."""
        return 2 * number

    spec = namespace["spec"] | {"trainer": {"steps": 1, "promptsPerStep": 1}}
    agent_run = train(spec, "agent", rows=namespace["rows"], rewards=[lambda response: len(response)], tools=[double])
    assert all(episode["reward"] == len(episode["response"]) for episode in agent_run.episodes(1))
    with pytest.raises(UserError, match=r"the equivalent field is spec\.trainer\.learningRate"):
        train({"trainer": {"lr": 1}}, "invalid")


def test_judge_reads_csv_with_spreadsheet_headers(project, grpojob):
    project.write_manifest(judgers=[{"name": "exact", "handler": {"builtin": "exact"}}])
    path = project.directory / "responses.csv"
    path.write_text(
        "Answer,Response,Stop Reason,Completion Tokens,State\n"
        "Paris,<think>Not Nice.</think>Paris,eos,7,{}\nParis,Nice,,,\n"
    )
    assert [json.loads(line)["reward"] for line in grpojob("judge", str(path)).stdout.splitlines()] == [1, 0]


def test_validate_reports_unused_input_and_unmatchable_labels(project, grpojob, caplog):
    project.write_manifest(judgers=[{"name": "sums", "handler": {"builtin": "gsm8k"}}])
    rows = [{"prompt": "Add.", "answer": 4}, {"prompt": "Where?", "answer": "Paris", "context": "France"}]
    tiny_models.write_jsonl(project.directory / "train.jsonl", rows)
    result = grpojob("validate")
    assert "is valid, with 2 warning(s)" in result.stdout
    assert "no response can match the label of 1 row" in result.stderr
    assert "line 2: 'context' looks like model input" in caplog.text


def test_validate_does_not_hide_torch_from_an_agent_loop(project, grpojob, monkeypatch):
    (project.directory / "loop.py").write_text("import torch\nasync def run(generate):\n    pass\n")
    project.write_manifest(rollout={"agent": {"python": "loop.py:run"}})
    # This process has imported torch already, so the real function would have no observable effect.
    monkeypatch.setattr(commands, "hide_torch_from_transformers", lambda _: pytest.fail("torch was hidden"))
    assert "is valid" in grpojob("validate").stdout


def test_validate_does_not_import_torch_and_leaves_it_importable(project):
    """This is the contract with transformers: it looks for torch only once, through the import system."""
    script = (
        "import importlib.util, sys\n"
        "from grpojob.entrypoints.cli import app\n"
        "app(sys.argv[1:], standalone_mode=False)\n"
        "print('torch' in sys.modules, importlib.util.find_spec('torch') is not None)"
    )
    command = [sys.executable, "-c", script, *project.build_command("validate")[1:]]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "is valid" in result.stdout and result.stderr == ""
    assert result.stdout.splitlines()[-1] == "False True"


def test_docs_links_resolve_to_existing_pages_and_headings():
    def list_anchors(page):
        headings = re.findall("^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in [tiny_models.REPOSITORY_ROOT / "README.md", *tiny_models.REPOSITORY_ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in list_anchors(target)), f"{page.name}: {name}#{anchor}"


def test_equivalent_fields_exist_in_the_field_reference():
    reference = (tiny_models.REPOSITORY_ROOT / "docs/fields.md").read_text()
    assert [name for name in framework_fields.EQUIVALENT_FIELDS if f"| `{name}` |" not in reference] == []
