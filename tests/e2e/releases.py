"""Images and charts of other grpojob versions, for upgrade tests."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.e2e.sandbox import runtime
from tests.utils import tiny_models

FIRST_RELEASE_COMMIT = "4b1b8c1"
_PACKAGE_DIRECTORIES = ("api", "operator", "workers")
_SOURCE_DIRECTORIES = (*_PACKAGE_DIRECTORIES, "charts")
_PRINT_CRD = "from tools.generate import render_crd; print(render_crd())"


def _add_field(module, class_header, field):
    """Return an edit that adds `field` to a class of the API package."""
    return (
        f"api/grpojob_api/{module}.py",
        f"class {class_header}:\n",
        f'class {class_header}:\n    {field}\n    "New."\n',
    )


# (path, old text, new text): defaulted fields at each kind of position, a changed default and a new status field.
_NEXT_RELEASE_EDITS = [
    _add_field("spec/job", "Spec(Schema)", "added_value: int = 1"),
    _add_field("spec/job", "Spec(Schema)", "added_section: CheckpointSpec = CheckpointSpec()"),
    _add_field("spec/sampling", "SamplingSpec(Schema)", "added_value: int = 1"),
    _add_field("spec/judgers", "JudgerSpec(Schema)", "added_value: int = 1"),
    _add_field("status", "Status(Progress)", "added_status: str | None = None"),
    ("api/grpojob_api/spec/checkpoint.py", "keep: Count = 2", "keep: Count = 3"),
    (
        "operator/grpojob_operator/controller/planner.py",
        "observed_generation=job.generation,",
        'observed_generation=job.generation, added_status="set",',
    ),
]


@dataclass(frozen=True)
class Release:
    image: str
    """Serves as both the operator image and the worker image."""
    chart: Path


def build_first_release(cluster, directory):
    source_directory = _create_source_directory(directory)
    extract_first_release(source_directory)
    return _import_release(cluster, "first", source_directory)


def extract_first_release(source_directory):
    """Write the first release's source, and return the PYTHONPATH that selects it."""
    command = ["git", "archive", FIRST_RELEASE_COMMIT, *_SOURCE_DIRECTORIES]
    archive = subprocess.check_output(command, cwd=tiny_models.REPOSITORY_ROOT)
    subprocess.run(["tar", "--extract"], input=archive, cwd=source_directory, check=True)
    return os.pathsep.join(str(source_directory / name) for name in _PACKAGE_DIRECTORIES)


def build_next_release(cluster, directory):
    """Build the checkout with `_NEXT_RELEASE_EDITS` applied and its CRD regenerated."""
    source_directory = _create_source_directory(directory)
    for name in _SOURCE_DIRECTORIES:
        shutil.copytree(
            tiny_models.REPOSITORY_ROOT / name, source_directory / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for path, old_text, new_text in _NEXT_RELEASE_EDITS:
        text = (source_directory / path).read_text()
        assert text.count(old_text) == 1, f"{path} should contain {old_text!r} once"
        (source_directory / path).write_text(text.replace(old_text, new_text))
    environment = os.environ | {"PYTHONPATH": str(source_directory / "api")}
    crd = subprocess.check_output(
        [sys.executable, "-c", _PRINT_CRD], cwd=tiny_models.REPOSITORY_ROOT, env=environment, text=True
    )
    assert "addedValue" in crd
    (source_directory / "charts/grpojob/templates/crd.yaml").write_text(crd)
    return _import_release(cluster, "next", source_directory)


def _create_source_directory(directory):
    source_directory = runtime.create_image_root(directory / "root") / "source"
    source_directory.mkdir()
    return source_directory


def _import_release(cluster, tag, source_directory):
    """Import an image whose PYTHONPATH selects `source_directory` over the checkout, which every container mounts."""
    image = f"localhost/grpojob:{tag}"
    python_path = "PYTHONPATH=" + ":".join(f"/source/{name}" for name in _PACKAGE_DIRECTORIES)
    # The checkout's console script imports a module that other releases may lack. Every release has `__main__`.
    executable = source_directory / "bin/grpojob"
    executable.parent.mkdir()
    executable.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m grpojob "$@"\n')
    executable.chmod(0o755)
    environment = [re.sub("^PATH=", "PATH=/source/bin:", variable) for variable in runtime.IMAGE_ENVIRONMENT]
    config = {"Env": [*environment, python_path]}
    runtime.import_image(image, source_directory.parent, config, cluster.get_node_prefix())
    return Release(image=image, chart=source_directory / "charts/grpojob")
