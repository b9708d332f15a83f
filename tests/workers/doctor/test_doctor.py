"""`grpojob doctor` on the transformers engine. tests/e2e/test_doctor.py runs it on vLLM and SGLang."""

from typer.testing import CliRunner

from grpojob.doctor.tiny_model import build_tiny_model
from grpojob.entrypoints.cli import app
from grpojob.models.policy import Policy
from grpojob.rollout.engines.hf.engine import TransformersEngine
from tests.utils.fast_paths import parse_doctor_table


def run_doctor(expected_exit_code):
    result = CliRunner().invoke(app, ["doctor", "--engine=transformers"], catch_exceptions=False)
    assert result.exit_code == expected_exit_code, result.output
    return parse_doctor_table(result.stdout)


def test_checks_pass_on_cpu_and_write_nothing_to_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = run_doctor(0)
    assert [rows[name][0] for name in ("prefix_tree", "gradient", "weight_update")] == ["ok"] * 3
    assert [rows[name][0] for name in ("flash_attention", "compiled_blocks", "cuda_graphs")] == ["skipped"] * 3
    assert rows["GPU"] == ["none"]
    assert not any(tmp_path.iterdir())


def test_faulty_kernel_and_stale_engine_weights_are_reported(monkeypatch):
    def raise_error(*_):
        raise RuntimeError("a | b")

    def create_stale_engine(policy, *arguments):
        return TransformersEngine(Policy(build_tiny_model()), *arguments)

    monkeypatch.setattr("grpojob.platforms.cpu.CpuPlatform.supports_flash_attention", lambda *_: True)
    monkeypatch.setattr("grpojob.models.attention.flash.attend_varlen", raise_error)
    monkeypatch.setattr("grpojob.trainer.worker.TransformersEngine", create_stale_engine)
    rows = run_doctor(1)
    assert rows["flash_attention"] == ["FAILED", r"RuntimeError: a \| b"]
    assert rows["gradient"][0] == "ok"
    assert rows["weight_update"][0] == "FAILED" and "nats per token" in rows["weight_update"][1]
