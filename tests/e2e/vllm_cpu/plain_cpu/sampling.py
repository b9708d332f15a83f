"""Gumbel sampling, and top-k and top-p through vLLM's own PyTorch implementation."""

import numpy as np
import torch


def gumbel_sample_cpu(logits, request_indices, temperatures, seeds, positions, apply_temperature, *_):
    scores = logits.double()
    for row, (request, position) in enumerate(zip(request_indices.tolist(), positions.tolist(), strict=True)):
        if temperature := float(temperatures[request]):
            noise = np.random.default_rng([int(seeds[request]) % 2**64, position]).gumbel(size=scores.shape[1])
            scores[row] += torch.from_numpy(noise) * (temperature if apply_temperature else 1)
    return scores.argmax(-1)


def cpu_topk_topp_sampling(logits, k, p):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits[:] = apply_top_k_top_p_pytorch(logits, k, p)


def cpu_topk_topp_exact(logits, k, p):
    cpu_topk_topp_sampling(logits, k, p)


def cpu_topk_sampling(logits, k):
    cpu_topk_topp_sampling(logits, k, None)


def cpu_topp_sampling(logits, p):
    cpu_topk_topp_sampling(logits, None, p)
