"""The client of a running vLLM server."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import override

from grpojob.distributed.nccl_version import parse_nccl_version
from grpojob.errors import UserError
from grpojob.rollout.engines.base import EngineError, EngineInfo, ParamMeta, TokenDelta, WeightSyncGroupConfig
from grpojob.rollout.engines.http_client import HttpEngine
from grpojob.rollout.engines.vllm_protocol import (
    LOGPROBS_MODE,
    build_init_info,
    build_sampling_params,
    build_update_info,
    check_parallelism,
)
from grpojob.rollout.types import GenerationRequest
from grpojob.utils.http import ServiceError

_REQUIRED_OPTIONS = (
    f"VLLM_SERVER_DEV_MODE=1, --enable-scale-out, --logprobs-mode {LOGPROBS_MODE} and --weight-transfer-config"
)


class VllmHttpEngine(HttpEngine):
    """Generates through vLLM's token endpoint, and updates weights through its development endpoints."""

    @override
    async def start(self) -> EngineInfo:
        server_name = self._client.name
        try:
            await self._get_when_available("/v1/models")  # unlike /server_info, it checks the bearer token
            server_info = await self._get_when_available("/server_info?config_format=json")
        except ServiceError as error:
            raise UserError(
                f"rollout.endpoints: {error}. Set rollout.token if the server has an API key, "
                f"and start it with {_REQUIRED_OPTIONS}"
            ) from None
        if not (config := server_info.get("vllm_config")):
            raise UserError(f"rollout.endpoints: {server_name} is not a vLLM server; check rollout.engine")
        if config["model_config"]["logprobs_mode"] != LOGPROBS_MODE or not config["weight_transfer_config"]:
            raise UserError(f"rollout.endpoints: start {server_name} with {_REQUIRED_OPTIONS}")
        check_parallelism(config["parallel_config"], f"rollout.endpoints: {server_name}")
        await self._post_ignoring_errors("/finish_weight_update")  # a killed job may have left an update open
        return EngineInfo(
            rank_count=config["parallel_config"]["tensor_parallel_size"],
            nccl_version=parse_nccl_version(server_info["system_env"]["pip_packages"] or ""),
            needs_coverage_check=True,  # a server does not report whether its reload mode has vLLM's own check
        )

    @override
    async def stream(self, request: GenerationRequest) -> AsyncGenerator[TokenDelta]:
        body = {"token_ids": request.prompt.tolist(), "sampling_params": build_sampling_params(request), "stream": True}
        async with aclosing(self._stream_events("/inference/v1/generate", body)) as events:
            async for event in events:
                for choice in event["choices"]:
                    for span in choice.get("weight_versions") or []:
                        self._check_version_label(span["version"])
                    logprobs = [entry["logprob"] for entry in (choice.get("logprobs") or {}).get("content") or []]
                    yield TokenDelta(choice["token_ids"] or [], logprobs, choice["finish_reason"] == "length")

    @override
    async def pause(self) -> None:
        await self._client.request_json("/pause?mode=abort&clear_cache=false")

    @override
    async def init_weight_sync_group(self, group: WeightSyncGroupConfig, rank_offset: int) -> None:
        body = {"init_info": build_init_info(group, rank_offset)}
        await self._client.request_json("/init_weight_transfer_engine", body)

    @override
    async def begin_update(self) -> None:
        await self._client.request_json("/start_weight_update")

    @override
    async def receive_weights(self, bucket: list[ParamMeta]) -> None:
        await self._client.request_json("/update_weights", {"update_info": build_update_info(bucket)})

    @override
    async def finish_update(self, version_label: str) -> None:
        await self._client.request_json("/finish_weight_update", {"weight_version": version_label})
        if not (await self._client.request_json("/reset_prefix_cache"))["success"]:
            raise EngineError(f"{self._client.name} could not reset its prefix cache after a weight update")
        self._version_label = version_label
        await self._client.request_json("/resume")

    @override
    async def get_checksums(self) -> dict[str, str]:
        return dict((await self._client.request_json("/weight_checker", {"action": "checksum"}))["checksums"])
