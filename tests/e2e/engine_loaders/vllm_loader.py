"""A model in vLLM's own worker, configured as grpojob configures it."""

import importlib
import os
from pathlib import Path
from unittest.mock import Mock, patch

import torch
from forking_server import hash_model_tensors, serve_loader
from vllm.config import set_current_vllm_config
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from grpojob.rollout.engines.base import EngineConfig, WeightSyncGroupConfig
from grpojob.rollout.engines.vllm import build_engine_args
from grpojob.rollout.engines.vllm_protocol import build_init_info, build_update_info

# vLLM imports these lazily, which would take seconds in each forked process.
_PRELOADED_MODULES = (
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu.model_runner",
    "vllm.model_executor.models.qwen3_moe",
    "vllm.lora.model_manager",
    "vllm.renderers.chat_utils",
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors",
)


class VllmLoader:
    def load_model(self, model_directory, options):
        engine_config = EngineConfig(
            dtype="float32",
            context_tokens=256,
            weight_backend=options.get("backend", "gloo"),
            engine_args={"enforce_eager": True, "gpu_memory_utilization": 0.01},
            lora_rank=options.get("lora_rank"),
        )
        os.environ["VLLM_RELOAD_MODE"] = options.get("reload_mode", "auto")
        config = build_engine_args(Path(model_directory), engine_config).create_engine_config()
        # LoRA in routed experts needs a GPU kernel. grpojob's adapters do not target them.
        with set_current_vllm_config(config), patch("vllm.lora.utils.is_in_target_modules", return_value=False):
            self._worker = UniProcExecutor(config).driver_worker

    def init_weight_sync_group(self, group, rank_offset):
        self._worker.init_weight_transfer_engine(build_init_info(WeightSyncGroupConfig(**group), rank_offset))

    def begin_update(self):
        self._worker.start_weight_update()

    def receive_weights(self, bucket):
        self._worker.update_weights(build_update_info(bucket))

    def receive_ipc_weights(self, bucket, handles):
        """Run vLLM's IPC receiver as on "GPU-0". The last item of each handle is its tensor."""
        with (
            patch.dict(os.environ, VLLM_ALLOW_INSECURE_SERIALIZATION="1"),
            patch("torch.cuda.get_device_properties", return_value=Mock(uuid="GPU-0")),
            patch("torch.accelerator.synchronize"),
            patch("vllm.distributed.weight_transfer.ipc_engine.rebuild_cuda_tensor", lambda *handle: handle[-1]),
        ):
            self._worker.update_weights(build_update_info(bucket, handles))

    def finish_update(self):
        self._worker.finish_weight_update()

    def get_checksums(self):
        return self._worker.compute_weight_checksums()

    def rejects_incomplete_updates(self):
        return self._worker.rejects_incomplete_updates()

    def load_adapter(self, adapter_directory):
        """Return the adapter's modules that vLLM ignores."""
        assert self._worker.add_lora(LoRARequest("adapter", 1, adapter_directory))
        return self._worker.find_ignored_adapter_modules(1)

    def hash_tensors(self):
        return hash_model_tensors(self._worker.get_model())


if __name__ == "__main__":
    # vLLM would import itself again for each new model class, only to leave CUDA uninitialized.
    registry._run_in_subprocess = lambda function: function()
    # The wheel has no CPU kernels. This one only reorders expert weights for another kernel.
    torch.ops._C.prepack_moe_weight = lambda weight, output, _isa: output.copy_(weight)
    load_general_plugins()
    for module_name in _PRELOADED_MODULES:
        importlib.import_module(module_name)
    serve_loader(VllmLoader)
