"""Detects engine tensors that a weight update leaves unloaded, which some engines' loaders do not report.

The engine receives a probe update of constant values, then the real update.
A tensor with the same checksum after both is stale.
"""

from collections.abc import Iterable, Mapping

from grpojob.errors import UserError

PROBE_VALUE = 0.3721
"""Fills every tensor of the probe update. It is arbitrary, so that no real tensor is filled with it."""
_SUFFIX_COMPONENTS = 4  # such as 0.self_attn.q_norm.weight; engines change only the prefix of an unfused tensor


def check_update_coverage(
    engine_name: str, sent_names: Iterable[str], probe_checksums: Mapping[str, str], checksums: Mapping[str, str]
) -> None:
    """Raise `UserError` if an engine tensor that comes from the checkpoint is equal after the two updates."""
    sent_suffixes = set(map(_get_suffix, sent_names))
    stale_names = [
        name
        for name, checksum in checksums.items()
        if checksum == probe_checksums.get(name) and _is_checkpoint_tensor(name, sent_suffixes)
    ]
    if stale_names:
        raise UserError(
            f"a weight update leaves {len(stale_names)} tensors of {engine_name} unloaded, such as {stale_names[0]}; "
            "use another rollout.engine for this model"
        )


def _is_checkpoint_tensor(name: str, sent_suffixes: set[str]) -> bool:
    """Exclude an engine's constants: scale factors, and the all-ones weight of a norm layer without parameters."""
    if ".k_norm." in name:  # engines keep an unused one in a layer that reuses an earlier layer's keys
        return False
    return _get_suffix(name) in sent_suffixes or (name.endswith(("weight", "bias")) and "norm" not in name)


def _get_suffix(name: str) -> str:
    """Return the last components of `name`, without a `rank:` prefix, and with `*` for a layer's index."""
    components = name.rpartition(":")[2].split(".")[-_SUFFIX_COMPONENTS:]
    return ".".join("*" if component.isdigit() else component for component in components)
