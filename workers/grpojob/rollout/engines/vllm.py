"""vLLM's `AsyncLLM` in a rollout worker.

vLLM is imported inside functions, because the driver reads `ENGINE` where vLLM is slow to import or not installed.
"""

import asyncio
import itertools
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, override

from grpojob.distributed.nccl_version import find_nccl_version
from grpojob.errors import UserError, get_first_line
from grpojob.rollout.engines.base import (
    COLOCATED_MEMORY_FRACTION,
    DEDICATED_MEMORY_FRACTION,
    AdapterEngine,
    EngineCapabilities,
    EngineConfig,
    EngineDefinition,
    EngineError,
    EngineInfo,
    InferenceEngine,
    IpcEngine,
    ParamMeta,
    SleepModeEngine,
    TokenDelta,
    WeightSyncGroupConfig,
    check_reserved_args,
)
from grpojob.rollout.engines.vllm_http import VllmHttpEngine
from grpojob.rollout.engines.vllm_protocol import (
    LOGPROBS_MODE,
    build_init_info,
    build_sampling_params,
    build_update_info,
    check_parallelism,
)
from grpojob.rollout.types import GenerationRequest
from grpojob.tokenization.multimodal import open_images

if TYPE_CHECKING:
    from vllm import AsyncEngineArgs
    from vllm.lora.request import LoRARequest

_MAX_LORA_RANK_CHOICES = (8, 16, 32, 64, 128, 256, 320, 512)  # the values that vLLM accepts for max_lora_rank


def build_engine_args(model_directory: Path, config: EngineConfig) -> "AsyncEngineArgs":
    """Merge grpojob's defaults, the user's arguments and the fixed ones. Raise `UserError` for an invalid argument."""
    from vllm import AsyncEngineArgs
    from vllm.platforms import current_platform

    default_args: dict[str, Any] = {
        "dtype": config.dtype,
        "max_model_len": config.context_tokens,
        "enable_prefix_caching": True,
        "gpu_memory_utilization": COLOCATED_MEMORY_FRACTION if config.colocated else DEDICATED_MEMORY_FRACTION,
        "distributed_executor_backend": "uni" if config.tensor_parallel == 1 else "mp",
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        "sleep_preserve_parameter_names": ["draft.*"],  # weight updates do not restore a speculative draft model
    }
    fixed_args = {
        "model": str(model_directory),
        "logprobs_mode": LOGPROBS_MODE,
        "generation_config": "vllm",
        "tensor_parallel_size": config.tensor_parallel,
        "weight_transfer_config": {"backend": config.weight_backend},
        "worker_extension_cls": "grpojob.rollout.engines.vllm_extension.WorkerExtension",
    }
    if config.colocated:
        fixed_args["enable_sleep_mode"] = current_platform.is_sleep_mode_available()
    if config.lora_rank:
        fixed_args["enable_lora"] = True
        fixed_args["max_lora_rank"] = min(rank for rank in _MAX_LORA_RANK_CHOICES if rank >= config.lora_rank)
    check_parallelism(config.engine_args, "rollout.engineArgs")
    check_reserved_args(config.engine_args, set(fixed_args))
    try:
        return AsyncEngineArgs(**default_args | config.engine_args | fixed_args)
    except (TypeError, ValueError) as error:
        raise UserError(f"rollout.engineArgs: {get_first_line(error)}") from None


class VllmEngine(InferenceEngine, SleepModeEngine, IpcEngine, AdapterEngine):
    """Generates and updates weights through an `AsyncLLM` that it owns."""

    def __init__(self, engine_args: "AsyncEngineArgs") -> None:
        self._engine_args = engine_args
        self._ids = itertools.count(1)
        self._adapter: LoRARequest | None = None
        self._adapter_directory = TemporaryDirectory(prefix="grpojob-adapter-")
        self._is_sleeping = False

    @override
    async def start(self) -> EngineInfo:
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        uses_ipc = self._engine_args.weight_transfer_config.backend == "ipc"
        if uses_ipc:  # vLLM's worker accepts IPC handles only as a pickle; this engine has no HTTP server
            os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
        # The default usage context limits a batch to 128 sequences and 2,048 tokens on every GPU.
        self._llm = AsyncLLM.from_engine_args(self._engine_args, usage_context=UsageContext.LLM_CLASS)
        return EngineInfo(
            rank_count=self._engine_args.tensor_parallel_size,
            nccl_version=find_nccl_version(),
            gpu_uuid=(await self._llm.collective_rpc("get_physical_gpu_uuid"))[0] if uses_ipc else None,
            needs_coverage_check=not all(await self._llm.collective_rpc("rejects_incomplete_updates")),
        )

    @override
    async def stream(self, request: GenerationRequest) -> AsyncGenerator[TokenDelta]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        params = SamplingParams(**build_sampling_params(request), output_kind=RequestOutputKind.DELTA)
        prompt = {"prompt_token_ids": request.prompt.tolist()}
        if images := request.images:  # vLLM expands the placeholders itself
            image_data = await asyncio.to_thread(open_images, images.files)
            prompt = {"prompt_token_ids": images.collapse(request.prompt), "multi_modal_data": {"image": image_data}}
        request_id = str(next(self._ids))
        async with aclosing(self._llm.generate(prompt, params, request_id, lora_request=self._adapter)) as outputs:
            async for output in outputs:
                if images and output.prompt_token_ids and output.prompt_token_ids != request.prompt.tolist():
                    raise EngineError("vLLM and the model's processor expand the image placeholders differently")
                (delta,) = output.outputs
                logprobs = [
                    candidates[token].logprob
                    for token, candidates in zip(delta.token_ids, delta.logprobs or [], strict=True)
                ]
                yield TokenDelta(list(delta.token_ids), logprobs, delta.finish_reason == "length")

    @override
    async def sleep(self) -> None:
        self._is_sleeping = True
        # Level 1 copies the weights to host memory. Level 2 discards them, so the next update must send them all.
        await self._llm.sleep(level=1 if self._engine_args.enable_lora else 2)

    @override
    async def pause(self) -> None:
        if self._is_sleeping:
            await self._llm.wake_up()
            self._is_sleeping = False
        await self._llm.pause_generation(mode="abort", clear_cache=False)

    @override
    async def init_weight_sync_group(self, group: WeightSyncGroupConfig, rank_offset: int) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferInitRequest

        init_info = build_init_info(group, rank_offset)
        await self._llm.init_weight_transfer_engine(WeightTransferInitRequest(init_info=init_info))

    @override
    async def begin_update(self) -> None:
        await self._llm.start_weight_update()

    @override
    async def receive_weights(self, bucket: list[ParamMeta]) -> None:
        await self._load_bucket(build_update_info(bucket))

    @override
    async def receive_ipc_weights(self, bucket: list[ParamMeta], handles: str) -> None:
        await self._load_bucket(build_update_info(bucket, handles))

    @override
    async def finish_update(self, version_label: str) -> None:
        await self._llm.finish_weight_update(weight_version=version_label)
        await self._llm.reset_encoder_cache()
        await self._resume_generation()

    @override
    async def get_checksums(self) -> dict[str, str]:
        rank_checksums = await self._llm.compute_weight_checksums()
        return {name: checksum for checksums in rank_checksums for name, checksum in checksums.items()}

    @override
    async def load_adapter(self, files: dict[str, bytes]) -> None:
        from vllm.lora.request import LoRARequest

        if self._adapter:
            await self._llm.remove_lora(self._adapter.lora_int_id)
        for name, content in files.items():
            Path(self._adapter_directory.name, name).write_bytes(content)
        adapter_id = next(self._ids)  # given an id that it has already loaded, vLLM keeps the previous adapter
        self._adapter = LoRARequest(str(adapter_id), adapter_id, self._adapter_directory.name)
        if not await self._llm.add_lora(self._adapter):
            raise EngineError("vLLM did not load the adapter")
        ignored_modules = (await self._llm.collective_rpc("find_ignored_adapter_modules", args=(adapter_id,)))[0]
        if ignored_modules:
            raise UserError(
                f"trainer.lora.targetModules: vLLM would ignore the adapter in {len(ignored_modules)} modules, "
                f"such as {ignored_modules[0]}; list only other modules"
            )
        await self._resume_generation()

    @override
    async def close(self) -> None:
        self._llm.shutdown()

    async def _load_bucket(self, update_info: dict[str, Any]) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest

        await self._llm.update_weights(WeightTransferUpdateRequest(update_info=update_info))

    async def _resume_generation(self) -> None:
        if not await self._llm.reset_prefix_cache():
            raise EngineError("vLLM could not reset its prefix cache after a weight update")
        await self._llm.resume_generation()


def _create_worker_engine(model_directory: Path, config: EngineConfig) -> VllmEngine:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")  # vLLM reads this when it is imported
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    return VllmEngine(build_engine_args(model_directory, config))


ENGINE = EngineDefinition(
    capabilities=EngineCapabilities(
        display_name="vLLM",
        supports_colocation=True,
        supports_lora_adapters=True,
        supports_images=True,
        memory_fraction_argument="gpu_memory_utilization",
        rendezvous="stateless",
        required_package="vllm",
    ),
    is_installed=lambda: find_spec("vllm") is not None,
    create_worker_engine=_create_worker_engine,
    create_endpoint_engine=VllmHttpEngine,
)
