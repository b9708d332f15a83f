"""The reference implementation: transformers' own model and logits processors, on one whole sequence at a time."""

import numpy as np
import torch
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from grpojob.types import Segment, Trajectory


def get_sampled_positions(segment):
    return torch.cat([torch.arange(span.start, span.stop) for span in segment.spans])


def get_reported_logprobs(segment_or_completion):
    return np.concatenate([span.logprobs for span in segment_or_completion.spans])


def build_trajectories(requests, completions):
    """Return one trajectory per completion, with distinct nonzero advantages."""
    return [
        Trajectory([Segment(np.concatenate([request.prompt, completion.tokens]), completion.spans)], index - 2.5)
        for index, (request, completion) in enumerate(zip(requests, completions, strict=True))
    ]


def compute_segment_logprobs(model, segment, temperature=1.0):
    """Return the differentiable logprob of each sampled token."""
    tokens = torch.as_tensor(segment.tokens, device=model.device).long()
    logprobs = (model(tokens[None], use_cache=False).logits[0, :-1] / temperature).log_softmax(-1)
    return logprobs.gather(1, tokens[1:, None])[:, 0][get_sampled_positions(segment) - 1]


@torch.no_grad()
def compute_sampling_logprobs(model, prompt, completion_tokens, sampling, *, sglang=False):
    """Return the (token, vocabulary) logprobs that a correct sampler reports for a completion.

    SGLang does not penalize the prompt's tokens, and reports logprobs from before top-k and top-p.
    """
    processors = LogitsProcessorList([RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))])
    processors.append(TemperatureLogitsWarper(float(sampling.temperature or 1)))
    if sampling.top_k and not sglang:
        processors.append(TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1 and not sglang:
        processors.append(TopPLogitsWarper(sampling.top_p))
    tokens = torch.as_tensor(np.concatenate([prompt, completion_tokens]), device=model.device).long()[None]
    logits = model(tokens, use_cache=False).logits.float()
    penalty_start = len(prompt) if sglang else 0
    rows = [
        processors(tokens[:, penalty_start:position], logits[:, position - 1])
        for position in range(len(prompt), tokens.shape[1])
    ]
    return torch.cat(rows).log_softmax(-1).cpu()


def compute_logprob_mismatch(model, request, completion, **options):
    """Return the largest absolute error of the logprobs that `completion` reports."""
    expected = compute_sampling_logprobs(model, request.prompt, completion.tokens, request.sampling, **options).numpy()
    return np.abs(expected[np.arange(len(expected)), completion.tokens] - get_reported_logprobs(completion)).max()


def pop_gradient(model):
    """Return the model's gradient as one vector, and clear it."""
    gradients = [
        torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in model.parameters()
    ]
    model.zero_grad()
    return torch.cat([gradient.flatten() for gradient in gradients])


def compute_relative_error(actual, expected):
    assert expected.norm() > 0
    return float((actual - expected).norm() / expected.norm())
