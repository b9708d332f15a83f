"""Finds the NCCL version of a Python environment. Ranks with different versions cannot form a process group."""

import re
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from grpojob.errors import UserError

_NCCL_REQUIREMENT = re.compile(r"^nvidia[-_]nccl[-_]cu\d+==(\d+\.\d+\.\d+)", re.MULTILINE)


def parse_nccl_version(pip_freeze_output: str) -> str | None:
    """Return the version of the NCCL wheel in `pip_freeze_output`, or None unless there is exactly one."""
    versions = set(_NCCL_REQUIREMENT.findall(pip_freeze_output))
    return versions.pop() if len(versions) == 1 else None


def find_nccl_version(environment_prefix: Path | None = None) -> str | None:
    """Return the NCCL version of the virtual environment at `environment_prefix`, by default this process's."""
    distributions: Iterable[metadata.Distribution] = metadata.distributions()
    if environment_prefix:
        site_packages = environment_prefix.glob("lib/python*/site-packages")
        distributions = metadata.distributions(path=list(map(str, site_packages)))
    return parse_nccl_version("\n".join(f"{package.name}=={package.version}" for package in distributions))


def check_nccl_versions(trainer_version: str | None, engine_name: str, engine_version: str | None) -> None:
    """Raise `UserError` if both versions are known and differ."""
    if trainer_version and engine_version and trainer_version != engine_version:
        raise UserError(
            f"the trainer has NCCL {trainer_version} and {engine_name} has NCCL {engine_version}, so they cannot "
            "form a process group; install the engine's version of torch in grpojob's environment"
        )
