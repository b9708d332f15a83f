"""FSDP2 on two gloo ranks gives the results of one unsharded rank."""

import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector
from transformers import AutoModelForCausalLM

from grpojob.checkpoint.metadata import write_metadata
from grpojob.distributed.parallel_dims import ParallelDims
from grpojob.models.loader import load_policy
from grpojob.platforms.cpu import CpuPlatform
from grpojob.platforms.registry import get_platform
from grpojob.trainer.trainer import Trainer
from grpojob.types import Distribution, Segment, Span, Trajectory
from tests.utils import reference, tiny_models
from tests.utils.expert_models import save_expert_model
from tests.utils.processes import find_free_ports, get_forkserver_context
from tests.utils.trainers import build_random_trajectories, switch_platform

LORA = {"lora": {"rank": 3}}


def init_gloo_rank(rank, port):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    ParallelDims(rank, 2).init_process_group("127.0.0.1", port, 60, backend="gloo")


def init_nccl_rank(port):
    ParallelDims().init_process_group("127.0.0.1", port, 60, backend=get_platform().process_group_backend)


@pytest.fixture(scope="module")
def run_on_two_ranks():
    """Return a function that calls `function(parallel_dims, *arguments)` on both ranks and returns rank 0's result."""
    (port,) = find_free_ports(1)
    pools = [ProcessPoolExecutor(1, get_forkserver_context(), init_gloo_rank, (rank, port)) for rank in range(2)]

    def run_function(function, *arguments):
        futures = [pool.submit(function, ParallelDims(rank, 2), *arguments) for rank, pool in enumerate(pools)]
        first_result, _ = (future.result() for future in futures)
        return first_result

    yield run_function
    for pool in pools:
        pool.shutdown()


def run_on_one_rank(function, *arguments):
    return function(ParallelDims(), *arguments)


@pytest.fixture(scope="module")
def untied_model(tmp_path_factory):
    """Return the directory of a model in which some weights have an odd row count, so that shards differ in size."""
    return tiny_models.save_model(tmp_path_factory.mktemp("qwen3"), "qwen3", intermediate_size=97)


def load_trainer(parallel_dims, model_directory, overrides):
    defaults = {"model": {"dtype": "float32"}, "algorithm": {"maxStaleness": 9}}
    spec = tiny_models.build_spec(**tiny_models.deep_merge(defaults, overrides))
    sharding = parallel_dims if torch.distributed.is_initialized() else None
    policy = load_policy(model_directory, spec, parallel_dims=sharding)
    assert policy.shares_prefixes
    frozen = policy if policy.adapter else load_policy(model_directory, spec, parallel_dims=sharding, frozen=True)
    return Trainer(policy, spec, frozen if spec.algorithm.kl_coef else None, parallel_dims)


def gather_vector(trainer, tensors):
    root = trainer.policy.fsdp_root
    return torch.cat([root.gather_full_tensor(tensor, torch.float32).flatten().cpu() for tensor in tensors]).numpy()


def compute_gradients(parallel_dims, model_directory, overrides, trajectories):
    """Return the gradients of two updates, and statistics that should not depend on the rank count.

    In the second update, the policy differs from the old policy and the reference, and a CPU uses the oneDNN kernels
    with selective checkpointing.
    """
    trainer = load_trainer(parallel_dims, model_directory, overrides)
    batch = trainer.build_step_batch(trajectories)
    parameters = trainer.policy.get_trainable_parameters().values()
    first_stats = trainer.compute_gradients(batch)
    first_gradient = gather_vector(trainer, (parameter.grad for parameter in parameters))
    with torch.no_grad():
        for parameter in parameters:
            parameter -= 0.02 * parameter.grad
    trainer.optimizer.zero_grad()
    if not trainer.policy.platform.is_gpu:
        switch_platform(trainer.policy, CpuPlatform(prefers_onednn=True, selective_checkpointing_threshold_bytes=0))
    second_stats = trainer.compute_gradients(batch, is_on_policy=False)
    second_gradient = gather_vector(trainer, (parameter.grad for parameter in parameters))
    stats = asdict(first_stats) | {"kl": second_stats.kl, "clip_fraction": second_stats.clip_fraction}
    stats["saved_tokens"] += stats.pop("forward_tokens")  # each rank computes a prefix that it shares with the other
    return np.append(first_gradient, second_gradient), stats


def build_trajectories(model_directory, *completions):
    """Return an on-policy trajectory for each (length, advantage)."""
    hf_model = AutoModelForCausalLM.from_pretrained(model_directory)
    trajectories = []
    for index, (length, advantage) in enumerate(completions):
        span = Span(2, np.zeros(length), Distribution(), 0)
        segment = Segment(np.arange(9 + index, 11 + index + length, dtype=np.int32), [span])
        logprobs = reference.compute_segment_logprobs(hf_model, segment).detach().numpy()
        trajectories.append(Trajectory([replace(segment, spans=[replace(span, logprobs=logprobs)])], advantage))
    return trajectories


def compute_error(actual, expected):
    return reference.compute_relative_error(torch.from_numpy(actual), torch.from_numpy(expected))


@pytest.mark.parametrize(
    "completions",
    [[(60, 1.0), (4, -1.0), (4, 0.5)], [(5, 1.0)], [(1, 1.0), (7, -1.0)], [(60, 1.0), (60, -1.0), (60, 2.0)]],
)
def test_gradient_matches_one_rank_with_uneven_or_empty_partitions(run_on_two_ranks, untied_model, completions):
    case = (untied_model, {"trainer": {"microBatchTokens": 64}}, build_trajectories(untied_model, *completions))
    actual, stats = run_on_two_ranks(compute_gradients, *case)
    expected, expected_stats = run_on_one_rank(compute_gradients, *case)
    assert compute_error(actual, expected) < 1e-5
    assert stats == pytest.approx(expected_stats, abs=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "trainer"),
    [
        ({"loss": "gspo", "clipLow": 0.03, "clipHigh": 0.03, "entropyCoef": 0.1}, {"cpuOffload": True}),
        ({"loss": "grpo", "klCoef": 0.5}, {"activationCheckpointing": "always"}),
        ({"klCoef": 0.5}, LORA),
    ],
)
def test_gradient_matches_one_rank_with_additional_forward_passes(run_on_two_ranks, tiny_llama, algorithm, trainer):
    overrides = {"algorithm": algorithm, "trainer": trainer | {"microBatchTokens": 40}}
    case = (tiny_llama, overrides, build_random_trajectories(5, tiny_models.build_model(), 1.0))
    actual, stats = run_on_two_ranks(compute_gradients, *case)
    expected, expected_stats = run_on_one_rank(compute_gradients, *case)
    assert compute_error(actual, expected) < 1e-5
    assert stats == pytest.approx(expected_stats, abs=1e-5)
    assert stats["kl"] > 0 or stats["clip_fraction"] > 0


def test_sharded_bfloat16_gradient_is_close_to_float32_gradient(run_on_two_ranks, untied_model):
    trajectories = build_trajectories(untied_model, (9, 1.0), (12, -1.0))
    actual, _ = run_on_two_ranks(compute_gradients, untied_model, {"model": {"dtype": "bfloat16"}}, trajectories)
    expected, _ = run_on_one_rank(compute_gradients, untied_model, {}, trajectories)
    assert 1e-4 < compute_error(actual, expected) < 0.2


@pytest.mark.gpu
@pytest.mark.parametrize("trainer", [{}, {"cpuOffload": True}, LORA])
def test_nccl_rank_matches_unsharded_gradient(untied_model, trainer):
    case = (untied_model, {"trainer": trainer}, build_trajectories(untied_model, (9, 1.0), (12, -1.0)))
    with ProcessPoolExecutor(1, get_forkserver_context(), init_nccl_rank, tuple(find_free_ports(1))) as pool:
        actual, _ = pool.submit(run_on_one_rank, compute_gradients, *case).result()
    expected, _ = run_on_one_rank(compute_gradients, *case)
    assert compute_error(actual, expected) < 1e-4


def load_parameter_vector(parallel_dims, model_directory, overrides):
    """Return the parameters of the policy and of its reference."""
    trainer = load_trainer(parallel_dims, model_directory, overrides)
    return gather_vector(trainer, [*trainer.policy.model.parameters(), *trainer.reference.model.parameters()])


@pytest.mark.parametrize("trainer", [{"cpuOffload": True}, LORA])
def test_sharded_load_of_merged_experts_equals_the_unsharded_load(run_on_two_ranks, tmp_path, trainer):
    save_expert_model(tmp_path, "glm4_moe", tie_word_embeddings=True)
    case = (load_parameter_vector, tmp_path, {"trainer": trainer, "algorithm": {"klCoef": 0.1}})
    np.testing.assert_array_equal(run_on_two_ranks(*case), run_on_one_rank(*case))


def train_and_save(parallel_dims, model_directory, overrides, trajectories, resume_directory, output_directory):
    """Train one step, write a checkpoint and an export, and return the gradient norm."""
    trainer = load_trainer(parallel_dims, model_directory, overrides)
    if resume_directory:
        trainer.load_checkpoint(resume_directory)
    grad_norm = trainer.step(trajectories).grad_norm
    output_directory.mkdir(exist_ok=True)
    trainer.save_checkpoint(output_directory)
    parallel_dims.all_reduce_sum(torch.zeros(1))  # a barrier, because the metadata has every rank's checksums
    if parallel_dims.rank == 0:
        write_metadata(output_directory, {"step": trainer.version, "ranks": parallel_dims.world_size})
    trainer.export_model(model_directory, output_directory / "model")
    return grad_norm


@pytest.mark.parametrize("trainer", [{}, LORA])
def test_checkpoint_resumes_with_another_rank_count_and_keeps_weights_tied(run_on_two_ranks, tmp_path, trainer):
    model_directory = tiny_models.save_model(tmp_path / "base", intermediate_size=97)
    trajectories = build_trajectories(model_directory, (9, 1.0), (12, -1.0))
    case = (model_directory, {"trainer": trainer | {"maxGradNorm": 0.1}}, trajectories)

    def train_steps(name, runners):
        grad_norms = []
        checkpoint_directory = None
        for step, run in enumerate(runners):
            output_directory = tmp_path / f"{name}-{step}"
            grad_norms.append(run(train_and_save, *case, checkpoint_directory, output_directory))
            checkpoint_directory = output_directory
        model = AutoModelForCausalLM.from_pretrained(checkpoint_directory / "model")
        assert model.lm_head.weight is model.get_input_embeddings().weight
        return grad_norms, parameters_to_vector(model.parameters()).detach()

    initial = parameters_to_vector(AutoModelForCausalLM.from_pretrained(model_directory).parameters()).detach()
    grad_norms, actual = train_steps("mixed", [run_on_two_ranks, run_on_one_rank, run_on_two_ranks, run_on_two_ranks])
    expected_grad_norms, expected = train_steps("unsharded", [run_on_one_rank] * 4)
    assert grad_norms == pytest.approx(expected_grad_norms, rel=1e-3)
    assert reference.compute_relative_error(actual - initial, expected - initial) < 1e-2
