"""Reject a run that certainly cannot fit, before any weights are downloaded or loaded.

These checks use lower bounds: tensors and files that must exist at the same time, and nothing that depends on data.
"""

import logging
import shutil
from pathlib import Path

import torch

from grpojob.checkpoint.metadata import read_metadata
from grpojob.errors import UserError
from grpojob.planning.deployment import Deployment, EngineLocation
from grpojob.planning.disk import compute_export_bytes, compute_min_new_checkpoint_bytes, compute_min_new_output_bytes
from grpojob.planning.engine_memory import estimate_sampler_copy
from grpojob.planning.model_profile import get_model_profile, load_model_profile
from grpojob.planning.placement import Placement
from grpojob.planning.requirements import estimate_trainer_gpu
from grpojob.planning.sizes import GIB, Components, format_bytes, get_largest, get_total
from grpojob.planning.trainer_memory import GRADIENTS, OPTIMIZER_STATE, REFERENCE, WEIGHTS, TrainerMemory
from grpojob.tokenization.model_info import ModelInfo
from grpojob.trainer.activation_estimate import FLOAT32_BYTES
from grpojob_api.spec.job import Spec
from grpojob_api.spec.resources import parse_quantity

log = logging.getLogger(__name__)


def check_disk_space(
    spec: Spec,
    model: ModelInfo,
    placement: Placement,
    output_directory: Path,
    checkpoint_steps: list[int],
    checkpoint_directory: Path | None = None,
) -> None:
    """Raise `UserError` if the run's remaining checkpoints and export, or the model's download, cannot be stored."""
    profile = get_model_profile(model.config)
    required = {"output files": compute_min_new_output_bytes(spec, profile, checkpoint_steps)}
    remedy = "Raise storage.size" if placement.address else "Free some space, or choose another --output"
    remedy += "; `grpojob plan` gives the sizes"
    if checkpoint_directory and _is_on_other_device(checkpoint_directory, output_directory):
        checkpoint_bytes = compute_min_new_checkpoint_bytes(spec, profile, checkpoint_steps)
        _check_free_space(checkpoint_directory, {"checkpoints": checkpoint_bytes}, remedy)
        required = {"the exported model": compute_export_bytes(spec, profile)}
    is_hub_model = not Path(spec.model.name).expanduser().is_dir()
    if is_hub_model and not placement.address:  # on a cluster, the other pods download the weights
        # A snapshot is REPOSITORY/snapshots/COMMIT, and REPOSITORY/blobs also holds partial downloads.
        cached_bytes = sum(path.lstat().st_size for path in model.directory.parents[1].rglob("*"))
        has_weights = any(model.directory.glob("*.safetensors"))
        min_download_bytes = profile.text_parameter_count * torch.bfloat16.itemsize - cached_bytes
        download = {"the model's download": 0 if has_weights else max(min_download_bytes, 0)}
        _check_free_space(model.directory, download, "Free some space, or set HF_HOME to a larger file system")
        if model.directory.stat().st_dev == output_directory.stat().st_dev:
            required |= download
    _check_free_space(output_directory, required, remedy)


def _is_on_other_device(path: Path, other_path: Path) -> bool:
    return path.exists() and path.stat().st_dev != other_path.stat().st_dev


def _check_free_space(directory: Path, required: Components, remedy: str) -> None:
    usage = shutil.disk_usage(directory)
    if usage.total:  # some FUSE file systems report no size
        _check_capacity(f"free disk space in {directory}", required, usage.free, remedy)


def check_rank_memory(
    spec: Spec, placement: Placement, resume_from: Path | None, *, gpu_bytes: int | None, machine_bytes: int
) -> None:
    """Raise `UserError` if a trainer rank's state cannot fit its GPU or its host.

    `gpu_bytes` is the total memory of the rank's GPU, or None on a CPU. `machine_bytes` is its host's memory plus
    swap. Log a warning if the state fits the GPU and the estimated peak does not.
    """
    deployment = Deployment.from_placement(spec, placement, on_gpu=bool(gpu_bytes))
    trainer = TrainerMemory(spec, load_model_profile(spec), deployment)
    finished_steps = read_metadata(resume_from)["step"] if resume_from else 0
    will_train = placement.is_training and finished_steps < spec.trainer.steps
    state = _compute_min_state(trainer, has_optimizer_state=will_train or bool(resume_from), has_gradients=will_train)

    if trainer.is_offloaded or not gpu_bytes:
        # Frozen weights on a CPU can be memory-mapped, and so need not be resident.
        resident = state | {REFERENCE: 0} | ({WEIGHTS: trainer.gradient_bytes} if spec.trainer.lora else {})
        required = {name: size * deployment.ranks_per_host for name, size in resident.items()}
        remedy = "Use more host memory or a smaller model; `grpojob plan` gives the sizes"
        _check_capacity(
            "host memory for the trainer", required, _get_host_bytes(spec, placement, machine_bytes), remedy
        )
    if not gpu_bytes:
        return
    training = ({} if trainer.is_offloaded else state) | estimate_sampler_copy(trainer)
    generating = training | {GRADIENTS: 0} | _compute_min_colocated_engine(trainer)
    remedy = f"Run `grpojob plan` with --gpu-memory {gpu_bytes // GIB}Gi for changes that make the job fit"
    description = f"GPU memory on each of {deployment.rank_count} trainer rank(s)"
    _check_capacity(description, get_largest([training, generating]), gpu_bytes, remedy)
    for requirement in estimate_trainer_gpu(trainer, gpu_bytes) if will_train else ():
        if not requirement.fits:
            log.warning("the job may run out of memory: %s. %s", requirement.format_usage(), remedy)


def _compute_min_state(trainer: TrainerMemory, *, has_optimizer_state: bool, has_gradients: bool) -> Components:
    """Return a lower bound on a rank's state. A vision tower is trained only if the prompts have images."""
    text_bytes = FLOAT32_BYTES * trainer.profile.text_parameter_count // trainer.deployment.rank_count
    gradient_bytes = min(trainer.gradient_bytes, text_bytes)
    return trainer.state | {
        OPTIMIZER_STATE: 2 * gradient_bytes if has_optimizer_state else 0,
        GRADIENTS: gradient_bytes if has_gradients else 0,
    }


def _compute_min_colocated_engine(trainer: TrainerMemory) -> Components:
    """Return a colocated engine's weights, unless `engineArgs` could shrink or offload them."""
    engine = trainer.deployment.engine
    other_arguments = trainer.spec.rollout.engine_args.keys() - {engine.memory_fraction_argument}
    if trainer.deployment.engine_location is not EngineLocation.COLOCATED or other_arguments:
        return {}
    return {f"{engine.display_name}'s weights": trainer.profile.text_parameter_count * trainer.compute_bytes}


def _get_host_bytes(spec: Spec, placement: Placement, machine_bytes: int) -> int:
    pod_limit = spec.trainer.resources.limits.get("memory") if placement.address else None
    return min(machine_bytes, int(parse_quantity(pod_limit))) if pod_limit else machine_bytes


def _check_capacity(description: str, required: Components, capacity_bytes: int, remedy: str) -> None:
    if get_total(required) > capacity_bytes:
        parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in required.items() if size)
        raise UserError(
            f"the job needs at least {format_bytes(get_total(required))} of {description} ({parts}), "
            f"and has {format_bytes(capacity_bytes)}. {remedy}"
        )
