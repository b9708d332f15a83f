"""A complete job on the cluster: a real model, vLLM, judger pods and Prometheus."""

from collections import Counter

import torch
from transformers import AutoModelForCausalLM

from grpojob_api.enums import Component
from tests.e2e import jobs
from tests.utils import tiny_models
from tests.utils.processes import wait_until

STEP_COUNT = 3
PROMPTS_PER_STEP = 2
GROUP_SIZE = 4


def test_smollm_trains_on_gsm8k_with_vllm_and_judger_pods(cluster, files, query_prometheus, tmp_path):
    job = tiny_models.build_manifest(
        "gsm8k",
        model={"name": "smollm"},
        data={
            "train": {"path": "gsm8k.jsonl"},
            "promptField": "question",
            "systemPrompt": "End with #### and the number.",
        },
        rollout=jobs.VLLM | {"groupSize": GROUP_SIZE, "sampling": {"maxNewTokens": 32}},
        judgers=[
            {"name": "gsm8k", "type": "router", "replicas": 2, "handler": {"builtin": "gsm8k"}},
            {"name": "brevity", "handler": {"python": "brevity.py:brevity"}},
        ],
        trainer={"steps": STEP_COUNT, "promptsPerStep": PROMPTS_PER_STEP, "learningRate": 1e-5},
        files=files,
        storage={"size": "5Gi"},
    )
    cluster.apply(job)

    loading_status = cluster.wait_for_status(
        "gsm8k", lambda status: status["reason"] == "LoadingModel", timeout_seconds=420
    )
    assert loading_status["message"] == "loading smollm"
    training_status = cluster.wait_for_status("gsm8k", lambda status: status["step"] >= 1, timeout_seconds=420)
    assert training_status["reason"] == "Running" and cluster.get_warning_events("gsm8k") == []
    roles = Counter(pod["metadata"]["labels"]["grpojob.dev/role"] for pod in cluster.list_live_pods("gsm8k"))
    assert roles == {"head": 1, "trainer": 1, "rollout": 1, "judger": 2}
    status = cluster.wait_for_phase("gsm8k", "Succeeded")
    cluster.kubectl("wait", "grpojob/gsm8k", "--for=condition=Complete", "--timeout=0")
    wait_until("the workers to terminate", lambda: not cluster.list_live_pods("gsm8k"))
    assert status["restarts"] == 0
    log = cluster.read_logs("gsm8k", line_count=-1)
    assert f"step {STEP_COUNT}/{STEP_COUNT}" in log and "Traceback" not in log

    cluster.download_output("gsm8k", ["metrics.jsonl", "model"], tmp_path)
    records = tiny_models.read_jsonl(tmp_path / "metrics.jsonl")
    assert [record["step"] for record in records] == [1, 2, 3]
    assert all(record["grad_norm"] > 0 and record["unscored"] == 0 for record in records)
    assert all(record["logprob_mismatch_max"] < 1e-3 for record in records)
    trained, base = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (tmp_path / "model", jobs.SMOLLM)
    )
    assert not any(
        torch.equal(actual, initial) for actual, initial in zip(trained.parameters(), base.parameters(), strict=True)
    )

    header, row = map(str.split, cluster.kubectl("get", "grpojobs").stdout.splitlines())
    columns = dict(zip(header, row, strict=True))
    assert (columns["PHASE"], int(columns["STEP"])) == ("Succeeded", STEP_COUNT)
    assert float(columns["REWARD"]) == round(records[-1]["reward_mean"], 4)

    stop_reasons = sum((Counter(record["stop_reasons"]) for record in records), Counter())
    assert status["stopReasons"] == stop_reasons
    assert stop_reasons.total() == STEP_COUNT * PROMPTS_PER_STEP * GROUP_SIZE
    episodes_query = 'max_over_time(grpojob_episodes_total{grpojob="gsm8k",split="train"}[30m])'
    assert query_prometheus(f"sum by (stop_reason) ({episodes_query}) > 0") == stop_reasons
    timeouts_query = 'max_over_time(grpojob_timeouts_total{grpojob="gsm8k"}[30m])'
    assert query_prometheus(f"sum by (component) ({timeouts_query})") == dict.fromkeys(Component, 0)
