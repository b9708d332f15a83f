"""`grpojob doctor` on vLLM and SGLang."""

import subprocess

import pytest

from tests.utils import tiny_models
from tests.utils.fast_paths import parse_doctor_table


@pytest.mark.parametrize(("arguments", "expected_engine"), [([], "vllm"), (["--engine=sglang"], "sglang")])
def test_doctor_updates_the_weights_of_a_real_engine(arguments, expected_engine):
    result = subprocess.run([tiny_models.GRPOJOB_EXECUTABLE, "doctor", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(line.startswith("| ") for line in filter(None, result.stdout.splitlines())), result.stdout
    status, detail = parse_doctor_table(result.stdout)["weight_update"]
    assert status == "ok" and detail.startswith(f"{expected_engine}: logprob mismatch")
