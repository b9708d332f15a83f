"""Runs the commands of the tutorials in the docs: a first job, an agent, and a job on Kubernetes."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from tests.utils import docs, tiny_models


def run_shell(directory, bin_directory, *lines):
    environment = os.environ | {"PATH": f"{bin_directory}:/usr/bin:/bin", "PYTHONPATH": ""}
    result = subprocess.run(
        docs.build_bash_command(*lines), cwd=directory, env=environment, capture_output=True, text=True
    )
    assert not result.returncode, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def venv_bin(tmp_path_factory):
    """Return the bin directory of a new virtual environment with the wheel and no extras."""
    directory = tmp_path_factory.mktemp("venv_bin")
    subprocess.run([sys.executable, "-m", "venv", directory], check=True)
    constraints = tiny_models.REPOSITORY_ROOT / "requirements/dev.txt"
    install = f"pip install --no-compile --constraint {constraints} grpojob-0.1.0-py3-none-any.whl"
    run_shell(directory, directory / "bin", f"pip wheel --no-deps {tiny_models.REPOSITORY_ROOT}", install)
    return directory / "bin"


def test_first_job_tutorial_runs_from_a_wheel(venv_bin, tmp_path):
    output = run_shell(tmp_path, venv_bin, *docs.read_shell_blocks("first-job.md", "Your own data and reward"))
    assert "is valid: 4 training and 1 evaluation rows" in output and "resuming after step 1" in output
    judge_result, eval_result = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    run = tmp_path / "plurals/runs/my-job"
    assert judge_result["reward"] == 0.995 and (run / "report.html").exists()
    assert eval_result["reward_mean"] == tiny_models.read_jsonl(run / "eval.jsonl")[-1]["reward_mean"]
    assert [line["grad_norm"] > 0 for line in tiny_models.read_jsonl(run / "metrics.jsonl")] == [True, True]


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("grpojob run job.yaml --set rollout.engine=vllm", "vllm"),
        ("grpojob run job.yaml --set logging.tensorboard=true", "logging"),
        ("grpojob-operator --worker-image any", "operator"),
    ],
)
def test_missing_extra_error_includes_the_install_command(venv_bin, project, command, extra):
    output = run_shell(project.directory, venv_bin, f"{command} 2>&1 || echo code $?")
    assert output.endswith(f" -m pip install 'grpojob[{extra}]'\ncode 2\n") and "Traceback" not in output


def test_install_from_git_url_trains(venv_bin, project, tmp_path):
    """The repository is built from the working tree, which may have uncommitted changes or not be a clone."""
    git = f"git --git-dir={tmp_path}/repo -c user.name=test -c user.email=test@localhost"
    commit = [f"{git} --work-tree=. {step}" for step in ("add api operator workers *.toml *.md", "commit -m all")]
    run_shell(tiny_models.REPOSITORY_ROOT, venv_bin, f"{git} init --bare", *commit)
    install = f"pip install --force-reinstall --no-deps git+{tmp_path.as_uri()}/repo"
    assert "step 3/3" in run_shell(project.directory, venv_bin, install, "grpojob run job.yaml")


def test_report_explains_zero_agent_reward_by_stop_reason(tmp_path):
    (tmp_path / "examples").symlink_to(tiny_models.REPOSITORY_ROOT / "examples")
    tutorial = docs.read_shell_blocks("agents.md", "When the reward is zero")
    output = run_shell(
        tmp_path, Path(sys.executable).parent, "grpojob validate examples/calculator/job.yaml", *tutorial
    )
    assert re.findall(r"step 1/1  reward 0.000  (\w+)", output) == ["length", "text_only"]
    assert "16 of 16 episodes reached the token limit" in (tmp_path / "runs/zero/report.html").read_text()
    assert "16 of 16 episodes never submitted an answer" in (tmp_path / "runs/max-tokens-64/report.html").read_text()


def test_kubernetes_tutorial_runs_from_local_manifest_to_exported_model(cluster, tiny_llama, tmp_path):
    """The pods cannot reach the hub, so the ConfigMap has a tiny model. The step count leaves time to suspend."""
    example = shutil.copytree(tiny_models.REPOSITORY_ROOT / "examples/arithmetic", tmp_path / "examples/arithmetic")
    shutil.copytree(tiny_llama, example, dirs_exist_ok=True)
    manifest = (example / "job.yaml").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", ".")
    (example / "job.yaml").write_text(manifest.replace("steps: 20", "steps: 9999"))

    def run_script(script):
        preamble = f'cd {tmp_path}; kubectl() {{ command kubectl --namespace={cluster.namespace} "$@"; }}'
        return cluster.run_command(*docs.build_bash_command(preamble, script)).stdout

    apply, watch, suspend, resume = docs.read_shell_blocks("kubernetes.md", "Run a job")
    run_script(apply)
    cluster.wait_for_status("arithmetic", lambda status: status["step"] >= 1)
    output = run_script(watch.replace("--watch", "").replace("--follow", ""))
    assert "Running" in output and "/9999  reward" in output
    run_script(suspend)
    steps = cluster.get_status("arithmetic")["step"] + 50
    cluster.patch_spec("arithmetic", trainer={"steps": steps})
    run_script(resume)
    assert "resuming after step" in cluster.read_logs("arithmetic", line_count=-1)
    assert (cluster.get_status("arithmetic")["step"], cluster.get_status("arithmetic")["restarts"]) == (steps, 0)
    (fetch,) = docs.read_shell_blocks("kubernetes.md", "Retrieving the model")
    run_script(fetch.replace("busybox", cluster.worker_image))
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").config.vocab_size == tiny_models.VOCAB_SIZE
