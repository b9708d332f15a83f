"""The start-up checks and a step on two FSDP ranks, with the real compiler generating CPU code."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest.mock import Mock, patch

import numpy as np
import torch
from torch._dynamo.utils import counters

from grpojob.distributed.parallel_dims import ParallelDims
from grpojob.models.loader import load_policy
from grpojob.platforms.cpu import CpuPlatform
from grpojob.trainer.fast_path_checks import verify_trainer_fast_paths
from grpojob.trainer.trainer import Trainer
from grpojob.types import Distribution, Segment, Span, Trajectory
from tests.utils import reference, tiny_models
from tests.utils.fast_paths import attend_varlen_on_cpu
from tests.utils.processes import find_free_ports

SPEC = tiny_models.build_spec(
    algorithm={"maxStaleness": 1}, trainer={"activationCheckpointing": "always", "microBatchTokens": 70}
)


class CompilingCpuPlatform(CpuPlatform):
    """A CPU that claims the GPU's fast paths."""

    def supports_flash_attention(self, dtype):
        return True

    def supports_compilation(self):
        return True


def compute_gradient(policy, parallel_dims):
    rng = np.random.default_rng(0)
    trajectories = []
    for index, length in enumerate([20, 31, 40, 27]):
        tokens = np.append(np.arange(10), rng.integers(2, 258, length)).astype(np.int32)
        span = Span(10, np.full(length, -6, np.float32), Distribution(), 0)
        trajectories.append(Trajectory([Segment(tokens, [span])], index - 1.5))
    trainer = Trainer(policy, SPEC, parallel_dims=parallel_dims)
    trainer.version = 1
    trainer.compute_gradients(trainer.build_step_batch(trajectories))
    parameters = policy.get_trainable_parameters().values()
    gradients = (policy.fsdp_root.gather_full_tensor(parameter.grad, torch.float32) for parameter in parameters)
    return torch.cat([gradient.flatten() for gradient in gradients]).numpy()


def run_rank(rank, port, model_directory):
    """Return the enabled paths, the graphs compiled by the checks and by the step, and the gradient."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    parallel_dims = ParallelDims(rank, 2)
    parallel_dims.init_process_group("127.0.0.1", port, 600, backend="gloo")
    platform = CompilingCpuPlatform(min_compiled_activations=0, prefers_onednn=False)
    kernel = Mock(side_effect=RuntimeError("a faulty device")) if rank else attend_varlen_on_cpu
    with patch("grpojob.models.attention.flash.attend_varlen", kernel):
        policy = load_policy(model_directory, SPEC, parallel_dims=parallel_dims, platform=platform)
        verify_trainer_fast_paths(policy, SPEC)
        checked_graph_count = counters["stats"]["unique_graphs"]
        gradient = compute_gradient(policy, parallel_dims)
    return policy.fast_paths, checked_graph_count, counters["stats"]["unique_graphs"] - checked_graph_count, gradient


def test_fault_on_one_rank_does_not_deadlock_and_step_reuses_checked_graphs(tiny_llama, monkeypatch):
    for name in ("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE"):  # importing vLLM on a CPU disables the compiler
        monkeypatch.delenv(name, raising=False)
    (port,) = find_free_ports(1)
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        results = list(pool.map(run_rank, range(2), [port] * 2, [tiny_llama] * 2))
    fast_paths, checked_graph_counts, new_graph_counts, gradients = zip(*results, strict=True)
    assert fast_paths == ({"flash_attention", "compiled_blocks"}, {"compiled_blocks"})
    assert min(checked_graph_counts) > 0 and new_graph_counts == (0, 0)
    expected = compute_gradient(load_policy(tiny_llama, SPEC), ParallelDims())
    assert reference.compute_relative_error(torch.from_numpy(gradients[0]), torch.from_numpy(expected)) < 1e-5
