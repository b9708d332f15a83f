"""Enable fast paths as a job does, and stand in for FlashAttention's kernel on a CPU."""

from itertools import pairwise
from unittest.mock import patch

import torch
from torch.nn.functional import scaled_dot_product_attention

from grpojob.models.policy import Policy
from grpojob.rollout.engines.hf.cuda_graph import verify_cuda_graphs
from grpojob.trainer.fast_path_checks import verify_trainer_fast_paths
from tests.utils import tiny_models


def create_verified_policy(model, dtype, *, platform=None, compiled=False):
    """Return a policy with every fast path that its device supports. Compilation takes seconds, so it is optional."""
    policy = Policy(model, dtype, platform=platform)
    with patch.object(type(policy.platform), "supports_compilation", return_value=compiled):
        checks = verify_trainer_fast_paths(policy, tiny_models.build_spec()) + verify_cuda_graphs(policy)
    assert not [check for check in checks if check.failure]
    return policy


def attend_varlen_on_cpu(query, key, value, bounds, scale, window):
    """Compute what `flash.attend_varlen` does, one sequence at a time."""
    outputs = []
    for queries, keys in zip(*(pairwise(offsets.tolist()) for offsets in bounds[:2]), strict=True):
        states = [query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]]
        ancestor_count = len(states[1]) - len(states[0])
        mask = torch.ones(len(states[0]), len(states[1]), dtype=torch.bool).tril(ancestor_count)
        mask = mask.triu(ancestor_count - window + 1) if window else mask
        by_head = (tensor.transpose(0, 1) for tensor in states)
        outputs.append(scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


def parse_doctor_table(text):
    """Return the other cells of each row by the row's first cell."""
    rows = ([cell.strip() for cell in line[1:-1].split(" | ")] for line in text.splitlines() if line.startswith("|"))
    return {name: cells for name, *cells in rows}
