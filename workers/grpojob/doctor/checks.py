"""The doctor's checks: a job's fast paths, a training gradient, and a weight update in a real job."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import chdir
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpojob.doctor.tiny_model import build_tiny_model, save_tiny_model
from grpojob.driver import job as driver
from grpojob.errors import JobError, enforce_timeout, format_error
from grpojob.models.comparison import check_close
from grpojob.models.fast_paths import FastPath
from grpojob.models.policy import Policy
from grpojob.observability.server import JobMonitor
from grpojob.planning.placement import resolve_local_placement
from grpojob.platforms.registry import get_gpu_count, get_platform
from grpojob.rollout.engines.hf.cuda_graph import verify_cuda_graphs
from grpojob.rollout.engines.registry import ENGINE_NAMES, get_capabilities, is_engine_installed
from grpojob.storage.journal import read_records
from grpojob.storage.layout import METRICS_FILE
from grpojob.trainer.fast_path_checks import build_probe_tree, verify_trainer_fast_paths
from grpojob.trainer.trainer import Trainer
from grpojob.types import Distribution, Segment, Span, Trajectory
from grpojob_api.constants import API_VERSION, KIND
from grpojob_api.spec.job import GRPOJob, Spec

_GRADIENT_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.1}
_SKIP_REASONS = {
    FastPath.FLASH_ATTENTION: "needs an Ampere or later GPU",
    FastPath.COMPILED_BLOCKS: "needs a GPU, and TORCH_COMPILE_DISABLE unset",
    FastPath.CUDA_GRAPHS: "needs a GPU",
}
# Only the defaults are read: the model, the data and the judger are never opened.
_DEFAULT_SPEC = Spec.model_validate(
    {
        "model": {"name": "unused"},
        "data": {"train": {"path": "unused"}},
        "judgers": [{"name": "unused", "handler": {"builtin": "exact"}}],
    }
)

_JOB_TIMEOUT_SECONDS = 900
# In nats per token. At `_LEARNING_RATE`, an engine with stale weights has a mismatch above 0.5.
_CPU_MISMATCH_TOLERANCE = 1e-3
_GPU_MISMATCH_TOLERANCE = 0.05
_LEARNING_RATE = 1e-2
_REWARD_CODE = "def score(response):\n    return sum(map(int, response.split())) / 1000\n"
# Without a GPU, the engines' defaults select GPU kernels, or reserve most of the host's memory.
_CPU_ENGINE_ARGS: dict[str, dict[str, Any]] = {
    "vllm": {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 28, "gpu_memory_utilization": 0.05},
    "sglang": {
        "device": "cpu",
        "attention_backend": "torch_native",
        "sampling_backend": "pytorch",
        "grammar_backend": "none",
        "disable_overlap_schedule": True,
        "max_total_tokens": 4096,
        "skip_server_warmup": True,
    },
}


class CheckStatus(StrEnum):
    """The outcome of a check."""

    OK = "ok"
    FAILED = "FAILED"
    SKIPPED = "skipped"


class CheckResult(NamedTuple):
    """One row of the doctor's table."""

    name: str
    status: CheckStatus
    detail: str


def check_trainer() -> Iterator[CheckResult]:
    """Yield a result for each fast path, then one for a gradient that uses the fast paths that passed."""
    try:
        policy = Policy(build_tiny_model(sliding_window=True).to(get_platform().device))
        yield from _check_fast_paths(policy)
        error = _compare_gradient(policy)
        yield CheckResult("gradient", CheckStatus.OK, f"relative error {error:.2g} in {_get_dtype_name(policy)}")
    except Exception as error:  # a faulty driver or device can raise anything, and must appear in the table
        yield CheckResult("gradient", CheckStatus.FAILED, format_error(error))


def _check_fast_paths(policy: Policy) -> Iterator[CheckResult]:
    all_checks = [
        policy.prefix_tree_check,
        *verify_trainer_fast_paths(policy, _DEFAULT_SPEC),
        *verify_cuda_graphs(policy),
    ]
    checks = {check.path: check for check in all_checks}
    for path in FastPath:
        if path not in checks:
            yield CheckResult(
                path, CheckStatus.SKIPPED, _SKIP_REASONS[path] if policy.shares_prefixes else "needs prefix_tree"
            )
        elif failure := checks[path].failure:
            yield CheckResult(path, CheckStatus.FAILED, failure)
        else:
            yield CheckResult(path, CheckStatus.OK, f"relative error {checks[path].max_relative_error:.2g}")


def _compare_gradient(policy: Policy) -> float:
    """Compare the trainer's gradient with the unmodified model's, one sequence at a time, in float32 on the CPU."""
    reference_model = build_tiny_model(sliding_window=True)
    tree = build_probe_tree(policy)
    sequences = [tree.tokens[path] for path in tree.paths.values()]
    token_count = sum(len(tokens) - 1 for tokens in sequences)
    trajectories = []
    for index, tokens in enumerate(sequences):
        advantage = index - 1.5
        token_ids = torch.from_numpy(tokens)
        logprobs = reference_model(token_ids[None, :-1]).logits[0].log_softmax(-1).gather(1, token_ids[1:, None])[:, 0]
        (-advantage * logprobs.sum() / token_count).backward()
        span = Span(1, logprobs.detach().numpy(), Distribution(), 0)
        trajectories.append(Trajectory([Segment(tokens.astype(np.int32), [span])], advantage))
    trainer = Trainer(policy, _DEFAULT_SPEC)
    trainer.compute_gradients(trainer.build_step_batch(trajectories))
    actual = _flatten_gradient(policy.model)
    expected = _flatten_gradient(reference_model)
    return check_close("the gradient", actual, expected, _GRADIENT_TOLERANCE[policy.dtype])


def _flatten_gradient(model: Any) -> Tensor:
    return torch.cat([parameter.grad.flatten().cpu() for parameter in model.parameters()])


def _get_dtype_name(policy: Policy) -> str:
    return str(policy.dtype).removeprefix("torch.")


def check_weight_update(engine: str | None) -> CheckResult:
    """Run a job of two steps, whose second step shows whether `engine` received the first step's update.

    If `engine` is None, use the first installed engine that this machine's GPUs can run.
    """
    gpu_count = get_gpu_count()
    engine = engine or _detect_engine(gpu_count)
    try:
        with TemporaryDirectory(prefix="grpojob-doctor-") as job_directory, chdir(job_directory):
            mismatch = asyncio.run(_measure_mismatch_after_update(engine, gpu_count))
    except Exception as error:  # a faulty engine can raise anything, and must appear in the table
        cause = str(error) if isinstance(error, JobError) else format_error(error)
        return CheckResult("weight_update", CheckStatus.FAILED, f"{engine}: {cause}")
    tolerance = _GPU_MISMATCH_TOLERANCE if gpu_count else _CPU_MISMATCH_TOLERANCE
    detail = f"{engine}: logprob mismatch {mismatch:.2g} after an update; the tolerance is {tolerance}"
    return CheckResult("weight_update", CheckStatus.OK if mismatch <= tolerance else CheckStatus.FAILED, detail)


def _detect_engine(gpu_count: int) -> str:
    def is_usable(engine: str) -> bool:
        capabilities = get_capabilities(engine)
        can_share_gpu = capabilities.is_embedded or capabilities.supports_colocation
        return is_engine_installed(engine) and (gpu_count != 1 or can_share_gpu)

    return next(filter(is_usable, ENGINE_NAMES))


async def _measure_mismatch_after_update(engine: str, gpu_count: int) -> float:
    job = _write_job(engine, gpu_count)
    output_directory = Path("output")
    async with enforce_timeout(_JOB_TIMEOUT_SECONDS, "a job of two steps"):
        await driver.run_job(job.spec, resolve_local_placement(job.spec, gpu_count), output_directory, JobMonitor(job))
    first_step, second_step = read_records(output_directory / METRICS_FILE)
    if not (first_step["grad_norm"] and second_step["trained_tokens"]):
        raise JobError(f"a step had nothing to train on; the stop reasons were {second_step['stop_reasons']}")
    if second_step["engine_replacements"]:
        raise JobError("the engine failed and was replaced")
    return float(second_step["logprob_mismatch_mean"])


def _write_job(engine: str, gpu_count: int) -> GRPOJob:
    """Write the job's model, data and reward in the working directory."""
    save_tiny_model(model_directory := Path("model").absolute())
    Path("reward.py").write_text(_REWARD_CODE)
    Path("train.jsonl").write_text("".join(json.dumps({"prompt": f"7 8 9 {token}"}) + "\n" for token in range(1, 5)))
    spec = {
        "model": {"name": str(model_directory)},
        "data": {"train": {"path": "train.jsonl"}},
        "rollout": {
            "engine": engine,
            "engineArgs": {} if gpu_count else _CPU_ENGINE_ARGS.get(engine, {}),
            "groupSize": 4,
            "sampling": {"maxNewTokens": 16},
        },
        "judgers": [{"name": "token-sum", "handler": {"python": "reward.py:score"}}],
        "trainer": {"steps": 2, "promptsPerStep": 2, "learningRate": _LEARNING_RATE},
    }
    return GRPOJob.model_validate(
        {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "doctor"}, "spec": spec}
    )
