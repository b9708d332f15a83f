"""A gloo backend for vLLM's weight transfer API, whose built-in backends all need GPUs."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferUpdateInfo
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

from grpojob.rollout.engines.vllm_rendezvous import create_stateless_gloo_group


@dataclass
class GlooInitInfo(base.WeightTransferInitInfo):  # type: ignore[misc]
    """The `init_info` of the gloo backend."""

    master_address: str
    master_port: int
    world_size: int
    rank_offset: int
    timeout_seconds: float


class GlooReceiver(base.WeightTransferEngine):  # type: ignore[misc]
    """Receives broadcast weights on the CPU. vLLM creates one in each of its workers."""

    init_info_cls = GlooInitInfo
    update_info_cls = NCCLWeightTransferUpdateInfo

    def init_transfer_engine(self, init_info: GlooInitInfo) -> None:
        """Join the trainer's process group."""
        self._group = create_stateless_gloo_group(
            init_info.master_address,
            init_info.master_port,
            rank=init_info.rank_offset + self.parallel_config.rank,
            world_size=init_info.world_size,
            timeout_seconds=init_info.timeout_seconds,
        )

    def start_weight_update(self) -> None:
        """Prepare the model to load weights in the checkpoint's layout."""
        start_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """Receive one bucket, without the base class's accelerator synchronization."""
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: NCCLWeightTransferUpdateInfo) -> None:
        """Receive all tensors of a bucket and then load them, since a loader may not consume a whole iterator."""
        named_tensors = []
        for name, dtype, shape in zip(update_info.names, update_info.dtype_names, update_info.shapes, strict=True):
            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            self._group.broadcast(tensor, 0).wait()
            named_tensors.append((name, tensor))
        self.model.load_weights(named_tensors)

    def finish_weight_update(self) -> None:
        """Convert the loaded weights to the layout of vLLM's kernels."""
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        """Release the process group."""
        self._group = None


class Register:
    """An empty `--worker-extension-cls`, which makes vLLM's workers import this module and register the backend."""


WeightTransferEngineFactory.register_engine("gloo", GlooReceiver)
