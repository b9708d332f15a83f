"""The `files` and `storage` sections of the spec: a job's input and output volumes on a cluster."""

from typing import Self

from pydantic import Field, model_validator

from grpojob_api.base import Schema, build_cel_config
from grpojob_api.spec.fields import NonEmptyString

_SOURCE_COUNT_ERROR = "set exactly one of configMap and claimName"


class FilesSpec(Schema):
    """The volume that is the working directory of every pod."""

    model_config = build_cel_config(("has(self.configMap) != has(self.claimName)", _SOURCE_COUNT_ERROR))

    config_map: NonEmptyString | None = None
    """A ConfigMap with one key per file."""
    claim_name: NonEmptyString | None = None
    """A PersistentVolumeClaim, which every pod mounts read-only."""

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if (self.config_map is None) == (self.claim_name is None):
            raise ValueError(_SOURCE_COUNT_ERROR)
        return self


class StorageSpec(Schema):
    """The volume that holds the output directory."""

    claim_name: NonEmptyString | None = None
    """An existing PersistentVolumeClaim. Unset: the operator creates a claim, which is not deleted with the job."""
    sub_path: NonEmptyString | None = None
    """Path of the output directory within the claim. Unset: the job's name."""
    size: str | None = Field(None, pattern=r"^[0-9]+[MGT]i?$")
    """Size of the created claim; raising it expands the claim. Unset: 100Gi, expanded to fit the model."""
    storage_class_name: NonEmptyString | None = None
    """Storage class of the created claim. With several trainer pods, it must support ReadWriteMany."""
