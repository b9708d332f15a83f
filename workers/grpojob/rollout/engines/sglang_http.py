"""The client of a running SGLang server."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, override

from grpojob.errors import UserError
from grpojob.rollout.engines.base import (
    DELTA_TOKEN_COUNT,
    EngineInfo,
    ParamMeta,
    TokenDelta,
    WeightSyncGroupConfig,
    check_parallel_sizes,
)
from grpojob.rollout.engines.http_client import HttpEngine
from grpojob.rollout.types import GenerationRequest
from grpojob.types import SamplingSemantics
from grpojob.utils.http import ServiceError

SAMPLING_SEMANTICS = SamplingSemantics(penalizes_prompt=False, top_p_after_top_k=False, logprobs_after_truncation=False)
# With their command-line aliases. SGLang numbers the ranks of a weight sync group by tensor-parallel rank alone.
_UNSUPPORTED_PARALLELISM = (
    *("dp_size", "data_parallel_size", "dp"),
    *("attn_dp_size", "attention_data_parallel_size"),
    *("pp_size", "pipeline_parallel_size", "pp"),
)


class SglangHttpEngine(HttpEngine):
    """Generates and updates weights through SGLang's native HTTP API."""

    _group_name: str | None = None

    @override
    async def start(self) -> EngineInfo:
        try:
            server_info = await self._get_when_available("/server_info")
            await self._client.request_json("/continue_generation", {})
        except ServiceError as error:
            raise UserError(
                f"rollout.endpoints: {error}. Start the server with --admin-api-key, and set rollout.token to that key"
            ) from None
        check_server_settings(server_info, f"rollout.endpoints: {self._client.name}")
        self._has_incremental_output = server_info["incremental_streaming_output"]
        await self._post_ignoring_errors("/end_weight_update")  # a killed job may have left an update open
        return EngineInfo(
            sampling_semantics=SAMPLING_SEMANTICS,
            rank_count=server_info["tp_size"],
            seed=server_info["random_seed"],
            needs_coverage_check=True,
        )

    @override
    async def stream(self, request: GenerationRequest) -> AsyncGenerator[TokenDelta]:
        body = {
            "input_ids": request.prompt.tolist(),
            "sampling_params": _build_sampling_params(request),
            "return_logprob": True,
            "stream": True,
        }
        received_count = 0
        async with aclosing(self._stream_events("/generate", body)) as events:
            async for event in events:
                meta_info = event["meta_info"]
                self._check_version_label(meta_info["weight_version"])
                first_new_index = 0 if self._has_incremental_output else received_count
                entries = meta_info.get("output_token_logprobs", [])[first_new_index:]
                received_count += len(entries)
                yield TokenDelta(
                    tokens=[entry[1] for entry in entries],
                    logprobs=[entry[0] for entry in entries],
                    is_length_limited=(meta_info["finish_reason"] or {}).get("type") == "length",
                )

    @override
    async def pause(self) -> None:
        await self._client.request_json("/pause_generation", {"mode": "abort"})

    @override
    async def init_weight_sync_group(self, group: WeightSyncGroupConfig, rank_offset: int) -> None:
        if self._group_name:
            with suppress(ServiceError):
                await self._client.request_json("/destroy_weights_update_group", {"group_name": self._group_name})
        body = {
            "master_address": group.address,
            "master_port": group.port,
            "world_size": group.world_size,
            "rank_offset": rank_offset,
            "group_name": group.name,
            "backend": group.backend,
        }
        await self._client.request_json("/init_weights_update_group", body)
        self._group_name = group.name

    @override
    async def begin_update(self) -> None:
        await self._client.request_json("/begin_weight_update", {})

    @override
    async def receive_weights(self, bucket: list[ParamMeta]) -> None:
        names, dtypes, shapes = zip(*bucket, strict=True)
        body = {
            "names": names,
            "dtypes": dtypes,
            "shapes": shapes,
            "group_name": self._group_name,
            "flush_cache": False,
        }
        await self._client.request_json("/update_weights_from_distributed", body)

    @override
    async def finish_update(self, version_label: str) -> None:
        await self._client.request_json("/end_weight_update", {})
        await self._client.read_body(await self._client.send_request("/flush_cache?timeout=30"))  # not JSON
        await self._client.request_json("/update_weight_version", {"new_version": version_label})
        self._version_label = version_label
        await self._client.request_json("/continue_generation", {})

    @override
    async def get_checksums(self) -> dict[str, str]:
        response = await self._client.request_json("/weights_checker", {"action": "checksum", "selector": "target"})
        return {
            f"{rank}:{name}": checksum
            for rank, rank_info in enumerate(response["ranks"])
            for name, checksum in rank_info["checksums"].items()
        }


def check_server_settings(settings: dict[str, Any], source: str) -> None:
    """Raise `UserError` for server `settings` that a job cannot train with. `source` names their origin."""
    check_parallel_sizes(settings, _UNSUPPORTED_PARALLELISM, source)
    if settings.get("enable_deterministic_inference"):
        raise UserError(
            f"{source}: with enable_deterministic_inference, all samples of a prompt would be equal; disable it"
        )


def _build_sampling_params(request: GenerationRequest) -> dict[str, Any]:
    """Return SGLang's sampling parameters. They have no seed, which SGLang uses only in its deterministic mode."""
    sampling = request.sampling
    return {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "min_p": 0.0,
        "repetition_penalty": sampling.repetition_penalty,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "max_new_tokens": sampling.max_new_tokens,
        "stop_token_ids": sorted(request.stop_ids),
        "stream_interval": DELTA_TOKEN_COUNT,
    }
