"""Estimate the size of the output directory."""

import math

from grpojob.planning.model_profile import ModelProfile, load_model_profile
from grpojob.planning.sizes import Components
from grpojob_api.spec.job import Spec

_WEIGHT_BYTES_PER_PARAMETER = 4  # float32
_OPTIMIZER_BYTES_PER_PARAMETER = 8  # AdamW's two float32 moments
_TEXT_BYTES_PER_TOKEN = 4
_EPISODE_RECORD_BYTES = 512
_METADATA_BYTES = 64 << 20  # tokenizer files, logs, metrics and report.html


def estimate_output_bytes(spec: Spec) -> int:
    """Return the peak size of the output directory.

    It covers the retained checkpoints, the one being written, the exported model and all rollout files. Only the
    model's config is read. Raise `UserError` if it is invalid, and `JobError` if the hub is unavailable.
    """
    return sum(estimate_output_components(spec, load_model_profile(spec)).values())


def estimate_output_components(spec: Spec, profile: ModelProfile) -> Components:
    """Return the peak size of the output directory, by kind of file."""
    # A timer or a graceful stop can add a checkpoint at any step. Pruning follows the write.
    checkpoint_count = min(spec.checkpoint.keep + 1, spec.trainer.steps)
    return {
        "checkpoints": checkpoint_count * compute_checkpoint_bytes(spec, profile),
        "exported model": compute_export_bytes(spec, profile),
        "rollout files and logs": _estimate_rollout_bytes(spec, profile) + _METADATA_BYTES,
    }


def compute_min_new_output_bytes(spec: Spec, profile: ModelProfile, checkpoint_steps: list[int]) -> int:
    """Return a lower bound on the output directory's growth, given the steps of the checkpoints that it holds."""
    peak_bytes, final_bytes = _compute_checkpoint_growth(spec, profile, checkpoint_steps)
    return max(peak_bytes, final_bytes + compute_export_bytes(spec, profile))  # an earlier export is kept


def compute_min_new_checkpoint_bytes(spec: Spec, profile: ModelProfile, checkpoint_steps: list[int]) -> int:
    """Return a lower bound on the growth of `checkpoints/` alone."""
    return max(_compute_checkpoint_growth(spec, profile, checkpoint_steps))


def _compute_checkpoint_growth(spec: Spec, profile: ModelProfile, checkpoint_steps: list[int]) -> tuple[int, int]:
    """Return the growth of `checkpoints/` in bytes: at its peak during a save, and after the last save."""
    last_step = max(checkpoint_steps, default=0)
    if last_step >= spec.trainer.steps:
        return 0, 0
    interval = spec.checkpoint.every_steps
    existing_count = len(checkpoint_steps)
    total_count = existing_count + math.ceil(spec.trainer.steps / interval) - last_step // interval
    checkpoint_bytes = compute_checkpoint_bytes(spec, profile)
    if not spec.trainer.lora:  # a vision tower that gets no images has no optimizer state
        checkpoint_bytes -= _OPTIMIZER_BYTES_PER_PARAMETER * (profile.parameter_count - profile.text_parameter_count)
    peak_count = min(total_count, max(spec.checkpoint.keep, existing_count) + 1)
    final_count = min(total_count, spec.checkpoint.keep)
    return (peak_count - existing_count) * checkpoint_bytes, (final_count - existing_count) * checkpoint_bytes


def compute_checkpoint_bytes(spec: Spec, profile: ModelProfile) -> int:
    """Return the size of one checkpoint: the trained weights and their optimizer state."""
    trained_count = profile.count_trained_parameters(spec.trainer.lora)
    return (_WEIGHT_BYTES_PER_PARAMETER + _OPTIMIZER_BYTES_PER_PARAMETER) * trained_count


def compute_export_bytes(spec: Spec, profile: ModelProfile) -> int:
    """Return the size of the exported float32 model or adapter."""
    lora = spec.trainer.lora
    exported_adapter = lora if lora and lora.export == "adapter" else None
    return _WEIGHT_BYTES_PER_PARAMETER * profile.count_trained_parameters(exported_adapter)


def _estimate_rollout_bytes(spec: Spec, profile: ModelProfile) -> int:
    """Assume that every episode has the maximum length. A record holds the last completion twice."""
    episode_count = spec.trainer.steps * spec.trainer.prompts_per_step * spec.rollout.group_size
    token_count = profile.get_context_tokens(spec) + spec.rollout.sampling.max_new_tokens
    return episode_count * (token_count * _TEXT_BYTES_PER_TOKEN + _EPISODE_RECORD_BYTES)
