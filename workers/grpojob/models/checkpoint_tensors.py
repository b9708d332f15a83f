"""A policy's tensors under the names, and in the layout, of the checkpoint that it was loaded from.

transformers renames and fuses tensors as it loads a checkpoint. Inference engines and exports need the originals. This
module reverses the internal rules of transformers/core_model_loading.py, and tests compare it with `save_pretrained`.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    apply_converters,
    build_glob_alternation,
    revert_weight_conversion,
)

from grpojob.models.policy import Policy
from grpojob.models.private_api import get_float32_patterns


class TensorMeta(NamedTuple):
    """Describes one checkpoint tensor."""

    name: str
    dtype: torch.dtype
    shape: torch.Size

    @property
    def nbytes(self) -> int:
        """The size of the tensor's data."""
        return self.shape.numel() * self.dtype.itemsize


@dataclass(frozen=True)
class ConversionGroup:
    """The smallest set of in-memory tensors that can be converted alone, and the checkpoint tensors that it becomes."""

    source_names: tuple[str, ...]
    tensors: tuple[TensorMeta, ...]
    is_rename: bool
    """Whether the only source tensor is stored unchanged."""

    @property
    def nbytes(self) -> int:
        """The total size of `tensors`."""
        return sum(tensor.nbytes for tensor in self.tensors)


class CheckpointTensors:
    """Lists a policy's checkpoint tensors without reading them, and gathers them one conversion group at a time.

    Parameters have `dtype`, except those that the architecture keeps in float32. Persistent buffers keep their own
    dtype. A LoRA adapter is merged, and a tied parameter appears once.
    """

    def __init__(self, policy: Policy, dtype: torch.dtype) -> None:
        self._policy = policy
        self._parameters = policy.get_base_parameters()
        self._buffer_names = _get_persistent_buffer_names(policy.model)
        self._dtypes = _get_parameter_dtypes(policy.model, self._parameters, dtype)
        meta_tensors = {
            name: torch.empty(parameter.shape, dtype=self._dtypes[name], device="meta")
            for name, parameter in self._parameters.items()
        }
        meta_tensors |= {name: policy.model.get_buffer(name).to("meta") for name in self._buffer_names}
        self.groups = _build_conversion_groups(policy.model, meta_tensors)
        """In the same order on every rank: the model's parameters, then its buffers."""

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        """Yield every checkpoint tensor, as `gather_group` returns it. Every rank must iterate to the end."""
        for group in self.groups:
            yield from self.gather_group(group).items()

    def gather_group(self, group: ConversionGroup) -> dict[str, Tensor]:
        """Return the unsharded, contiguous tensors of `group.tensors`, in that order, on the policy's device.

        This is a collective call if the policy is sharded. The results may share storage with the model or each other.
        """
        sources = {name: self._gather_source(name) for name in group.source_names}
        if group.is_rename:
            return {group.tensors[0].name: sources[group.source_names[0]].contiguous()}
        converted = revert_weight_conversion(self._policy.model, sources)
        return {tensor.name: converted[tensor.name].contiguous() for tensor in group.tensors}

    def _gather_source(self, name: str) -> Tensor:
        policy = self._policy
        if name in self._parameters:
            return policy.gather_merged_parameter(name, self._parameters[name], self._dtypes[name])
        return policy.model.get_buffer(name).detach().to(policy.device)


def _get_persistent_buffer_names(model: Any) -> list[str]:
    state_names = model.state_dict().keys()
    return [name for name, _ in model.named_buffers() if name in state_names]


def _get_parameter_dtypes(model: Any, parameters: dict[str, Tensor], dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Return the dtype that `from_pretrained(dtype=dtype)` gives each parameter."""
    if not (float32_patterns := get_float32_patterns(model, dtype)):
        return dict.fromkeys(parameters, dtype)
    float32_regex, _, _ = build_glob_alternation([*float32_patterns])
    return {name: torch.float32 if float32_regex.search(name) else dtype for name in parameters}


def _build_conversion_groups(model: Any, meta_tensors: dict[str, Tensor]) -> list[ConversionGroup]:
    """Partition `meta_tensors` so that converting each part alone gives the same result as converting them all."""
    # Some renaming rules depend on the other names in the state dict, so renames come from one complete conversion.
    new_names = {id(tensor): name for name, tensor in revert_weight_conversion(model, meta_tensors).items()}
    transforms = reversed(get_model_conversion_mapping(model, add_legacy=False))
    converters: Any = [rule.reverse_transform() for rule in transforms if isinstance(rule, WeightConverter)]
    sources_by_target: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in meta_tensors.items():
        target_name, _ = apply_converters(name, converters)
        sources_by_target[target_name][name] = tensor

    groups = []
    for sources in sources_by_target.values():
        first_source = next(iter(sources.values()))
        is_rename = len(sources) == 1 and id(first_source) in new_names
        targets = {new_names[id(first_source)]: first_source} if is_rename else revert_weight_conversion(model, sources)
        metadata = tuple(TensorMeta(name, tensor.dtype, tensor.shape) for name, tensor in targets.items())
        groups.append(ConversionGroup(tuple(sources), metadata, is_rename))
    return groups
