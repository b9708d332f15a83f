"""Request payloads and checks that are common to vLLM workers and vLLM servers. This module does not import vLLM."""

from typing import Any

from grpojob.rollout.engines.base import DELTA_TOKEN_COUNT, ParamMeta, WeightSyncGroupConfig, check_parallel_sizes
from grpojob.rollout.types import GenerationRequest

LOGPROBS_MODE = "processed_logprobs"  # the default mode ignores the temperature, top-p and penalties
_UNSUPPORTED_PARALLELISM = ("data_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size")


def build_sampling_params(request: GenerationRequest) -> dict[str, Any]:
    """Return the arguments of vLLM's `SamplingParams`.

    Neutral values are included, because a server takes omitted ones from the model's generation_config.json.
    """
    sampling = request.sampling
    return {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": 0.0,
        "repetition_penalty": sampling.repetition_penalty,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "max_tokens": sampling.max_new_tokens,
        "seed": request.seed,
        "stop_token_ids": sorted(request.stop_ids),
        "ignore_eos": True,  # request.stop_ids is the complete list
        "logprobs": 0,
        "detokenize": False,
        "stream_interval": DELTA_TOKEN_COUNT,
    }


def check_parallelism(settings: dict[str, Any], source: str) -> None:
    """Raise `UserError` if `settings` give vLLM ranks other than tensor-parallel ones. `source` names their origin."""
    check_parallel_sizes(settings, _UNSUPPORTED_PARALLELISM, source)


def build_init_info(group: WeightSyncGroupConfig, rank_offset: int) -> dict[str, Any]:
    """Return the `init_info` with which an engine joins `group`."""
    init_info: dict[str, Any] = {
        "master_address": group.address,
        "master_port": group.port,
        "world_size": group.world_size,
        "rank_offset": rank_offset,
    }
    if group.backend == "gloo":
        init_info["timeout_seconds"] = group.timeout_seconds
    return init_info


def build_update_info(bucket: list[ParamMeta], ipc_handles: str | None = None) -> dict[str, Any]:
    """Return the `update_info` that describes `bucket`."""
    names, dtypes, shapes = map(list, zip(*bucket, strict=True))
    update_info: dict[str, Any] = {"names": names, "dtype_names": dtypes, "shapes": shapes}
    if ipc_handles:
        update_info["ipc_handles_pickled"] = ipc_handles
    return update_info
