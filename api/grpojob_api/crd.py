"""Build the CustomResourceDefinition of GRPOJob."""

from typing import Any

from grpojob_api.compatibility import build_stored_schema
from grpojob_api.constants import GROUP, KIND, PLURAL, VERSION
from grpojob_api.openapi import build_structural_schema
from grpojob_api.spec.job import MAX_NAME_LENGTH, NAME_PATTERN
from grpojob_api.status import Status

_PRINTER_COLUMNS = [
    {"name": "Phase", "type": "string", "jsonPath": ".status.phase"},
    {"name": "Reason", "type": "string", "jsonPath": ".status.reason"},
    {"name": "Step", "type": "integer", "jsonPath": ".status.step"},
    {"name": "Reward", "type": "number", "jsonPath": ".status.reward"},
    {"name": "Restarts", "type": "integer", "jsonPath": ".status.restarts"},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
    {"name": "Message", "type": "string", "jsonPath": ".status.message", "priority": 1},
]
_IMMUTABLE_FIELDS = [
    # The run's identity. The driver does not resume a run directory that has a different one.
    "seed",
    "model.name",
    "model.revision",
    "data.train",
    "data.mix",
    "data.shuffle",
    "data.promptField",
    "data.answerField",
    "trainer.lora.rank",
    "trainer.lora.alpha",
    "trainer.lora.targetModules",
    # The run directory's location. In a different directory, training would restart from step 0.
    "storage.claimName",
    "storage.subPath",
    "storage.storageClassName",
]


def build_crd() -> dict[str, Any]:
    """Return the CustomResourceDefinition as a Kubernetes object."""
    name_schema = {"type": "string", "pattern": NAME_PATTERN, "maxLength": MAX_NAME_LENGTH}
    status_schema = build_structural_schema(Status, with_defaults=False)
    schema = {
        "description": "Trains a language model with GRPO.",
        "type": "object",
        "required": ["spec"],
        "x-kubernetes-validations": [_build_immutability_rule(path) for path in _IMMUTABLE_FIELDS],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object", "properties": {"name": name_schema}},
            "spec": build_stored_schema(),
            "status": status_schema,
        },
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Deleting a CRD deletes every job, so `helm uninstall` must keep it.
        "metadata": {"name": f"{PLURAL}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["grpo"]},
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": _PRINTER_COLUMNS,
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def _build_immutability_rule(path: str) -> dict[str, str]:
    """Return a CEL rule that rejects setting, changing or unsetting the spec field `path` after the first step."""
    has_new_value = _build_presence_check("self", path)
    has_old_value = _build_presence_check("oldSelf", path)
    is_untrained = "!has(oldSelf.status) || !has(oldSelf.status.step) || oldSelf.status.step == 0"
    is_equal = f"self.spec.{path} == oldSelf.spec.{path}"
    return {
        "rule": f"{is_untrained} || ({has_new_value} ? {has_old_value} && {is_equal} : !({has_old_value}))",
        "message": "is immutable once the job has trained a step; create a new job to change it",
        "fieldPath": f".spec.{path}",
    }


def _build_presence_check(variable: str, path: str) -> str:
    """Return a CEL expression for whether `path` is set. `has()` fails on a missing parent, so each one is tested."""
    names = path.split(".")
    return " && ".join(f"has({variable}.spec.{'.'.join(names[: depth + 1])})" for depth in range(len(names)))
