"""Fill a model that was loaded on the meta device with its checkpoint's weights, one tensor at a time.

It uses the internal conversion rules of transformers/core_model_loading.py. Tests compare it with `from_pretrained`.
"""

import copy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.modeling_utils import str_to_torch_dtype

from grpojob.models.private_api import reinitialize_modules
from grpojob.utils.weight_files import list_weight_files


@dataclass
class _Conversion:
    """The checkpoint tensors that transformers merges, splits or renames together."""

    first_target: str
    dtype: torch.dtype
    converter: Any
    """None for a tensor that is at most renamed."""
    source_patterns: dict[str, str | None] = field(default_factory=dict)
    """Each checkpoint key, with the converter's pattern that it matches."""


def open_checkpoint(model_directory: Path) -> dict[str, Any]:
    """Return the open safetensors file of each checkpoint key."""
    # With mmap, every page that was read would stay resident until its file is closed.
    files = [safe_open(path, "pt", backend="pread") for path in list_weight_files(model_directory)]
    return {key: file for file in files for key in file.keys()}  # noqa: SIM118 (not a dict)


def build_meta_tensor(file: Any, key: str) -> Tensor:
    """Return the tensor `key` on the meta device, from the header of the open safetensors `file`."""
    header = file.get_slice(key)
    return torch.empty(header.get_shape(), dtype=str_to_torch_dtype[header.get_dtype()], device="meta")


class WeightReader:
    """Gives `model` the values that `from_pretrained` would, while holding one conversion's tensors in host memory.

    The constructor loads the buffers. It makes each parameter a CPU placeholder that has no storage of its own, since
    peft would move a new adapter to a meta parameter's device. `load_parameters` then fills the placeholders.
    """

    def __init__(self, model: Any, files: dict[str, Any], device: torch.device) -> None:
        self._model = model
        self._files = files
        self._device = device
        conversions = _plan_conversions(model, list(files))
        self._conversions = {
            name: conversion for conversion in conversions for name in self._run_conversion(conversion, is_dry_run=True)
        }
        used_keys = {key for conversion in conversions for key in conversion.source_patterns}
        self.unused_keys = sorted(files.keys() - used_keys)
        """The checkpoint tensors that `model` has no module for, such as multi-token prediction layers."""
        self._converted: dict[str, Tensor] = {}
        """The results of a one-to-many conversion that have not been requested yet."""
        self._tie_equal_parameters()
        self._load_buffers()
        self._pending: dict[nn.Parameter, str] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if name in self._conversions:
                self._pending.setdefault(parameter, name)
        for name, parameter in model.named_parameters():
            if parameter not in self._pending:
                raise ValueError(f"the checkpoint has no tensor for {name}")
            placeholder = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
            torch.utils.swap_tensors(parameter, nn.Parameter(placeholder, parameter.requires_grad))

    def load_parameters(self, module: nn.Module) -> None:
        """Read the parameters of `module` that are still placeholders, onto the device."""
        for parameter in module.parameters():
            if name := self._pending.pop(parameter, None):
                parameter.data = self._read_tensor(name).to(self._device).contiguous()

    def _tie_equal_parameters(self) -> None:
        """Tie the pairs that the checkpoint stores twice. transformers does so only if it can compare their values."""
        tied_names = self._model.all_tied_weights_keys
        for target, source in list(tied_names.items()):
            is_stored_twice = target in self._conversions and source in self._conversions
            if is_stored_twice and not torch.equal(self._read_tensor(target), self._read_tensor(source)):
                del tied_names[target]
        self._model.tie_weights(recompute_mapping=False)

    def _load_buffers(self) -> None:
        """Compute the buffers as the model's initializer does, then overwrite those that the checkpoint has."""
        for module in self._model.modules():
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                setattr(module, name, torch.empty_like(buffer, device="cpu"))
        reinitialize_modules(self._model)
        for name, buffer in self._model.named_buffers():
            if name in self._conversions:
                buffer.data = self._read_tensor(name)

    def _read_tensor(self, name: str) -> Tensor:
        if name not in self._converted:
            self._converted |= self._run_conversion(self._conversions[name], is_dry_run=False)
        return self._converted.pop(name)

    def _run_conversion(self, conversion: _Conversion, *, is_dry_run: bool) -> dict[str, Tensor]:
        """Return the model's tensors that `conversion` produces; meta tensors in a dry run."""

        def read_source(key: str) -> Tensor:
            if is_dry_run:
                return build_meta_tensor(self._files[key], key)
            tensor: Tensor = self._files[key].get_tensor(key)
            return tensor.to(conversion.dtype)

        if not conversion.converter:
            return {conversion.first_target: read_source(next(iter(conversion.source_patterns)))}
        converter = copy.deepcopy(conversion.converter)
        for key, pattern in conversion.source_patterns.items():
            converter.add_tensor(conversion.first_target, key, pattern, partial(read_source, key))
        results = converter.convert(conversion.first_target, model=self._model, config=self._model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


def _plan_conversions(model: Any, checkpoint_keys: list[str]) -> list[_Conversion]:
    """Group the keys that `model` uses, by the rules of transformers' `convert_and_load_state_dict_in_model`."""
    rules = get_model_conversion_mapping(model)
    state_dict = model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    converters_by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    conversions: dict[str, _Conversion] = {}
    for key in sorted(checkpoint_keys, key=dot_natural_key):  # experts are stacked in this order
        target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state_dict)
        if target not in state_dict and key in state_dict:
            target, pattern = key, None
        if target not in state_dict:
            continue
        if target not in conversions:
            converter = converters_by_pattern[pattern] if pattern else None
            conversions[target] = _Conversion(first_target=target, dtype=state_dict[target].dtype, converter=converter)
        conversions[target].source_patterns[key] = pattern
    return list(conversions.values())
