"""Guards against spec changes that would break stored jobs. tests/e2e/test_upgrade.py performs a real upgrade."""

import hashlib
import json
import re

from pydantic import create_model

from grpojob_api import compatibility
from grpojob_api.compatibility import BASELINE_DEFAULTS, iterate_schema
from grpojob_api.crd import build_crd
from grpojob_api.spec.checkpoint import CheckpointSpec
from grpojob_api.spec.job import Spec
from grpojob_api.spec.judgers import JudgerSpec
from tools import generate

BASELINE_SHA256 = "4397cf43d5de1c3d8063ca015ee9dcd7a5002de595d85ca101943c159f9e5a1f"


def get_crd_nodes():
    (version,) = build_crd()["spec"]["versions"]
    return dict(iterate_schema(version["schema"]["openAPIV3Schema"]["properties"]["spec"]))


def get_defaulted_paths():
    return {path for path, node in get_crd_nodes().items() if "default" in node}


def test_baseline_defaults_are_unchanged():
    digest = hashlib.sha256(json.dumps(BASELINE_DEFAULTS, sort_keys=True).encode()).hexdigest()
    assert digest == BASELINE_SHA256, "baseline_defaults.json describes the first release, and must not be edited"


def test_crd_has_defaults_for_baseline_fields_only():
    assert get_defaulted_paths() <= BASELINE_DEFAULTS.keys()
    assert all(not node["default"] for node in get_crd_nodes().values() if isinstance(node.get("default"), dict))


def test_added_fields_get_no_crd_default(monkeypatch):
    expected_paths = get_defaulted_paths()
    judger = create_model("NextJudger", __base__=JudgerSpec, added=(int, 1))
    added_fields = {"added": (int, 1), "section": (CheckpointSpec, CheckpointSpec()), "judgers": (list[judger], ...)}
    monkeypatch.setattr(compatibility, "Spec", create_model("NextSpec", __base__=Spec, **added_fields))
    assert {"spec.added", "spec.section.keep", "spec.judgers[].added"} <= get_crd_nodes().keys()
    assert get_defaulted_paths() == expected_paths


def test_no_field_is_removed_and_no_implicit_default_changes():
    """The operator applies implicit defaults to running jobs, because the API server does not store them."""
    recorded_defaults = json.loads(generate.IMPLICIT_DEFAULTS_PATH.read_text())
    assert recorded_defaults.keys() | BASELINE_DEFAULTS.keys() <= get_crd_nodes().keys()
    assert recorded_defaults.items() <= generate.get_implicit_defaults().items()


def test_cel_rules_guard_each_field_that_may_be_absent():
    nodes = get_crd_nodes()
    for path, node in nodes.items():
        for validation in node.get("x-kubernetes-validations", []):
            for reference in re.findall(r"\bself((?:\.\w+\b(?!\())+)", validation["rule"]):
                relative_path = ""
                for name in reference.split(".")[1:]:
                    is_required = name in nodes[path + relative_path].get("required", [])
                    relative_path += f".{name}"
                    is_guarded = f"has(self{relative_path})" in validation["rule"]
                    assert is_required or is_guarded or "default" in nodes[path + relative_path], validation["rule"]
