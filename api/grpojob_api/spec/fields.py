"""Field types that several sections of the spec share."""

from typing import Annotated

from pydantic import Field

from grpojob_api.base import Schema

NonEmptyString = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0)]

_PYTHON_REFERENCE_PATTERN = r"^.+:[A-Za-z_][A-Za-z0-9_]*$"
# It rejects a user name or password in the URL, because a manifest is not confidential.
_URL_PATTERN = r"^https?://[^/@?#\s]+(/[^\s]*)?$"
PythonReference = Annotated[str, Field(pattern=_PYTHON_REFERENCE_PATTERN)]
Url = Annotated[str, Field(pattern=_URL_PATTERN)]
PATTERN_DESCRIPTIONS = {
    _PYTHON_REFERENCE_PATTERN: "file.py:name or package.module:name",
    _URL_PATTERN: "an http:// or https:// URL without a user name or password",
}
"""Validation errors give these in place of the regular expressions."""


class SecretKey(Schema):
    """A reference to one key of a Kubernetes Secret."""

    name: NonEmptyString
    """Name of a Secret in the job's namespace."""
    key: NonEmptyString = "token"
    """Key of the Secret that holds the token."""


class BearerToken(Schema):
    """The source of an HTTP bearer token."""

    env: str = Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    """The environment variable that holds the token."""
    secret: SecretKey | None = None
    """Cluster only. The Secret from which the variable `env` is set."""
