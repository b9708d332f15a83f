"""Methods that grpojob adds to the workers of a vLLM that it starts, for `collective_rpc`.

This module holds every access to a private vLLM attribute. tests/e2e/test_weight_sync_contract.py runs each of them
against vLLM's real worker.
"""

from typing import Any

import torch

from grpojob.platforms.cuda_transfer import get_gpu_uuid
from grpojob.rollout.engines.vllm_gloo import Register


class WorkerExtension(Register):
    """A mixin that vLLM adds to the bases of its worker class."""

    device: torch.device
    model_runner: Any

    def get_physical_gpu_uuid(self) -> str:
        """Return the UUID of this worker's GPU."""
        return get_gpu_uuid(self.device)

    def rejects_incomplete_updates(self) -> bool:
        """Return whether vLLM itself fails an update that omits a parameter.

        It does so only in its direct reload mode, and only if the model's loader reports what it has loaded.
        """
        # Private: set in vllm/model_executor/model_loader/reload/direct.py.
        return bool(getattr(self.model_runner.get_model(), "_required_params", None))

    def find_ignored_adapter_modules(self, adapter_id: int) -> list[str]:
        """Return the modules of a loaded LoRA adapter that match no layer. vLLM skips them without an error."""
        # Private: this repeats the lookup of LoRAModelManager.activate_adapter in vllm/lora/model_manager.py.
        manager = self.model_runner.lora_manager._adapter_manager
        adapter = manager.get_adapter(adapter_id)
        applied_ids = {id(manager._get_lora_layer_weights(adapter, name)) for name in manager.modules}
        return [name for name, weights in adapter.loras.items() if id(weights) not in applied_ids]
