"""Run the transformers engine through its scheduler, in the test's own process."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from grpojob.rollout.engines.hf.decoder import DecoderConfig
from grpojob.rollout.engines.hf.engine import TransformersEngine
from grpojob.rollout.engines.hf.scheduler import EmbeddedScheduler
from grpojob.rollout.types import GenerationRequest
from grpojob_api.spec.sampling import RepetitionDetectionSpec
from tests.utils import reference, tiny_models

STOP_IDS = frozenset(range(1, 9))  # several, so that completions end at many lengths
SMALL_GRAPH_CONFIG = DecoderConfig(initial_graph_capacity=16)  # so that short completions enlarge the KV cache


def build_requests(sampling, prompt_lengths=(1, 9, 150, 140), group_size=3, seed=0):
    """Return requests whose prompts are prefixes of one sequence, except for their last token."""
    tokens = np.random.default_rng(0).integers(9, 258, 200, np.int32)
    prompts = [np.append(tokens[: length - 1], np.int32(length + 9)) for length in prompt_lengths] * group_size
    return [
        GenerationRequest(
            prompt=prompt,
            sampling=sampling,
            stop_ids=STOP_IDS,
            seed=seed + index,
            timeout_seconds=60,
            repetition_detection=RepetitionDetectionSpec(enabled=False),
        )
        for index, prompt in enumerate(prompts)
    ]


@contextmanager
def start_engine(policy, weight_version=0, decoder_config=SMALL_GRAPH_CONFIG, **options):
    """Yield an engine. On exit, wait for its thread to finish."""
    with ThreadPoolExecutor(1) as executor:
        yield TransformersEngine(
            policy, executor, lambda: weight_version, str, decoder_config=decoder_config, **options
        )


def create_scheduler(engine):
    return EmbeddedScheduler([engine], tiny_models.build_spec())


def generate_completions(policy, requests, weight_version=0, **options):
    async def generate_all(scheduler):
        return await asyncio.gather(*map(scheduler.generate, requests))

    with start_engine(policy, weight_version, **options) as engine:
        return asyncio.run(generate_all(create_scheduler(engine)))


def record_input_shapes(policy):
    """Return a list that receives the (row count, token count) of each forward pass."""
    shapes = []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
    return shapes


def compute_max_mismatch(model, requests, completions):
    return max(reference.compute_logprob_mismatch(model, *pair) for pair in zip(requests, completions, strict=True))
