"""The lock files in requirements/ are complete pins that agree with pyproject.toml."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.utils import tiny_models

LOCK_DIRECTORY = tiny_models.REPOSITORY_ROOT / "requirements"
PROJECT = tomllib.loads((tiny_models.REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
DEVELOPMENT = PROJECT["dependencies"] + EXTRAS["operator"] + EXTRAS["logging"] + EXTRAS["dev"]


def read_pins(path):
    return [Requirement(line) for line in path.read_text().splitlines() if not line.startswith("#")]


@pytest.mark.parametrize("path", sorted(LOCK_DIRECTORY.glob("*.txt")), ids=lambda path: path.stem)
def test_lock_has_exact_versions_and_no_url(path):
    assert "://" not in path.read_text()
    assert {specifier.operator for pin in read_pins(path) for specifier in pin.specifier} == {"=="}
    assert all(pin.specifier for pin in read_pins(path))


@pytest.mark.parametrize(
    ("name", "requirements"),
    [("dev", DEVELOPMENT), ("e2e-vllm", DEVELOPMENT + EXTRAS["vllm"]), ("operator", EXTRAS["operator"])],
)
def test_lock_satisfies_pyproject(name, requirements):
    pins = read_pins(LOCK_DIRECTORY / f"{name}.txt")
    versions = {pin.name: next(iter(pin.specifier)).version for pin in pins}
    for requirement in map(Requirement, requirements):
        if requirement.name != PROJECT["name"]:
            version = versions.get(canonicalize_name(requirement.name))
            assert version and version in requirement.specifier, f"{requirement} is not locked; run make upgrade"
