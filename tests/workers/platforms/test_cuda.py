"""The fast paths that need a GPU: FlashAttention, compiled blocks and CUDA graphs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.utils import counters
from torch.nn.functional import scaled_dot_product_attention

from grpojob.models.attention.blocks import AttentionLimits
from grpojob.models.attention.flash import FlashBackend
from grpojob.models.fast_paths import FastPath
from grpojob.models.policy import Policy
from grpojob.models.prefix_tree import pack_trees
from grpojob.platforms.cuda import CudaPlatform
from grpojob.rollout.engines.hf.cuda_graph import verify_cuda_graphs
from grpojob.rollout.engines.hf.decoder import DecoderConfig
from grpojob_api.spec.sampling import SamplingSpec
from tests.utils import reference, tiny_models
from tests.utils.fast_paths import create_verified_policy
from tests.utils.hf_engine import build_requests, compute_max_mismatch, generate_completions, record_input_shapes
from tests.utils.trainers import (
    build_random_trajectories,
    compute_reference_gradient,
    compute_tree_gradient,
    get_hf_model,
)

pytestmark = pytest.mark.gpu
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_key_value_heads": 1}


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from([0, 1, 5, 200]), st.sampled_from([1, 900, 1 << 18]))
def test_flash_attention_attends_to_each_nodes_ancestors(seed, window, keys_per_call):
    rng = np.random.default_rng(seed)
    sequences = [np.empty(0, np.int32)]
    for _ in range(rng.integers(1, 12)):
        prefix = sequences[rng.integers(len(sequences))][: rng.integers(400)]
        sequences.append(np.append(prefix, rng.integers(0, 3, rng.integers(1, 200), np.int32)))
    (tree,) = pack_trees(sequences[1:], 10_000)
    torch.manual_seed(seed)
    *states, grad_output = (
        torch.randn(1, head_count, len(tree), 32).to("cuda", torch.bfloat16) for head_count in (6, 2, 2, 6)
    )
    float64_states = [tensor.double().requires_grad_() for tensor in states]
    is_visible = np.zeros((len(tree), len(tree)), bool)
    for path in tree.paths.values():
        for depth, node in enumerate(path, 1):
            is_visible[node, path[:depth][-window:]] = True
    mask = torch.as_tensor(is_visible).cuda()
    expected = scaled_dot_product_attention(*float64_states, mask, scale=0.2, enable_gqa=True)
    backend = FlashBackend(tree, window, grad_output.device, AttentionLimits(keys_per_flash_call=keys_per_call))
    actual = backend.compute_attention(*(tensor.requires_grad_() for tensor in states), 0.2)
    results = (
        torch.cat([part.detach().flatten() for part in (output, *torch.autograd.grad(output, inputs, grad_output))])
        for output, inputs in ((actual, states), (expected, float64_states))
    )
    assert reference.compute_relative_error(*results) < 1e-2


@pytest.mark.parametrize(
    ("architecture", "dtype", "recompute", "tolerance"),
    [("gemma3_text", "float32", False, 1e-4), ("llama", "float32", True, 1e-4), ("qwen3", "bfloat16", True, 0.1)],
)
def test_compiled_blocks_match_the_reference_gradient_and_compile_once(architecture, dtype, recompute, tolerance):
    torch.compiler.reset()
    hf_model = get_hf_model(architecture, "cuda")
    graph_counts = [counters["stats"]["unique_graphs"]]
    platform = CudaPlatform(min_compiled_activations=0)
    model = tiny_models.build_model(architecture).cuda()
    policy = create_verified_policy(model, dtype, platform=platform, compiled=True)
    assert FastPath.COMPILED_BLOCKS in policy.fast_paths
    for seed in range(3):
        trajectories = build_random_trajectories(seed, hf_model, 0.7, max_turn_length=60)
        actual, _ = compute_tree_gradient(policy, trajectories, 4096, recompute=recompute)
        expected = compute_reference_gradient(hf_model, trajectories, "dapo", 0.7)
        assert reference.compute_relative_error(actual, expected) < tolerance
        graph_counts.append(counters["stats"]["unique_graphs"])
    assert graph_counts[0] < graph_counts[1] == graph_counts[3]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.3)])
def test_most_decode_steps_replay_a_graph(dtype, tolerance):
    policy = create_verified_policy(tiny_models.build_model("gemma3_text").cuda(), dtype)
    requests = [replace(request, stop_ids=frozenset([9])) for request in build_requests(SamplingSpec(maxNewTokens=400))]
    input_shapes = record_input_shapes(policy)
    completions = generate_completions(policy, requests, decoder_config=DecoderConfig())
    assert compute_max_mismatch(get_hf_model("gemma3_text", "cuda"), requests, completions) < tolerance
    assert len(input_shapes) < 20 < 256 < max(len(completion.tokens) for completion in completions)


def test_model_that_synchronizes_with_the_host_decodes_without_graphs(monkeypatch):
    monkeypatch.setitem(tiny_models.ARCHITECTURES, "qwen3_moe", EXPERTS)
    hf_model, model = (tiny_models.build_model("qwen3_moe").cuda() for _ in range(2))
    model.set_experts_implementation("eager")
    policy = Policy(model, "float32")
    requests = build_requests(SamplingSpec(maxNewTokens=30))
    (check,) = verify_cuda_graphs(policy)
    assert "synchroniz" in check.failure
    input_shapes = record_input_shapes(policy)
    completions = generate_completions(policy, requests)
    assert policy.shares_prefixes and len(input_shapes) >= max(len(completion.tokens) for completion in completions)
    assert compute_max_mismatch(hf_model, requests, completions) < 1e-3


@pytest.mark.parametrize("trainer", [{}, {"lora": {"rank": 8}}])
def test_run_learns_and_resumes(project, grpojob, trainer):
    project.write_manifest(
        data={"eval": {"path": "train.jsonl"}},
        rollout={"engine": "transformers"},
        algorithm={"klCoef": 0.01},
        trainer=trainer | {"steps": 20, "learningRate": 1e-2},
    )
    grpojob("run", "--set", "trainer.steps=6")
    assert "resuming after step 6" in grpojob("run").stdout
    first_evaluation, *_, last_evaluation = project.read_records("eval.jsonl")
    assert last_evaluation["reward_mean"] > first_evaluation["reward_mean"] + 0.3
    assert 1e-4 < max(record["logprob_mismatch_mean"] or 0 for record in project.read_records()) < 0.05
