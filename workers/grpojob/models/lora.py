"""LoRA adapters, implemented by peft."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from grpojob.errors import UserError
from grpojob.models.parallelize import get_decoder_blocks
from grpojob.utils.weight_files import is_fingerprint
from grpojob_api.spec.job import Spec


class LoraAdapter:
    """A new adapter with the settings of `trainer.lora`."""

    def __init__(self, model: Any, spec: Spec) -> None:
        """Insert the adapter into `model` in place, and freeze the base parameters."""
        from peft import LoraConfig, get_peft_model

        lora = spec.trainer.lora
        assert lora
        targets = _find_target_modules(model, lora.target_modules)
        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=lora.rank,
            lora_alpha=lora.alpha,
            target_modules=[*targets],
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in targets.values()),
        )
        torch.manual_seed(spec.seed)  # every rank and every attempt must initialize the same adapter
        self._peft_model = get_peft_model(model, config)
        config.base_model_name_or_path = spec.model.name
        config.revision = None if is_fingerprint(spec.model.revision) else spec.model.revision
        self._layers = {f"{name}.weight": model.get_submodule(name) for name in targets}

    def disable(self) -> AbstractContextManager[None]:
        """Return a context in which the model computes the base model's outputs."""
        return self._peft_model.disable_adapter()

    @torch.no_grad()
    def merge_weight(self, name: str, weight: Tensor) -> Tensor:
        """Return the base parameter `name` plus the adapter's delta for it, if any. `weight` is not modified."""
        return weight + self._layers[name].get_delta_weight("default") if name in self._layers else weight

    def save_pretrained(self, weights: dict[str, Tensor], output_directory: Path) -> None:
        """Write the adapter in peft's format. `weights` are its unsharded parameters, by their names in the model."""
        state_dict = {f"base_model.model.{name}": weight for name, weight in weights.items()}
        self._peft_model.save_pretrained(str(output_directory), state_dict=state_dict, save_embedding_layers=False)


def resolve_target_names(requested_names: list[str], available_names: set[str]) -> set[str]:
    """Return `requested_names`, or all `available_names` if it is empty. Raise UserError for an unknown name."""
    if unknown_names := set(requested_names) - available_names:
        raise UserError(
            f"trainer.lora.targetModules: the model has no linear layer named {min(unknown_names)}; "
            f"choose from {', '.join(sorted(available_names))}"
        )
    return set(requested_names) or available_names


def _find_target_modules(model: Any, requested_names: list[str]) -> dict[str, nn.Module]:
    """Return the decoder blocks' linear layers that `requested_names` selects.

    vLLM would ignore an adapter on the output head or a vision tower.
    """
    block_modules = {module for block in get_decoder_blocks(model) for module in block.modules()}
    linear_layers = {
        path: module
        for path, module in model.named_modules()
        if module in block_modules and isinstance(module, nn.Linear | Conv1D)
    }
    target_names = resolve_target_names(requested_names, {path.rpartition(".")[2] for path in linear_layers})
    return {path: module for path, module in linear_layers.items() if path.rpartition(".")[2] in target_names}
