"""The `model` section of the spec."""

from typing import Literal

from grpojob_api.base import Schema
from grpojob_api.spec.fields import NonEmptyString


class ModelSpec(Schema):
    """The model to train."""

    name: NonEmptyString
    """A Hugging Face hub id, or a directory with safetensors weights and a tokenizer."""
    revision: NonEmptyString = "main"
    """Branch, tag or commit of a hub model."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Compute dtype. auto is bfloat16 on a GPU and float32 on a CPU. Master weights are always float32."""
    chat_template: NonEmptyString | None = None
    """A Jinja file that replaces the tokenizer's chat template. `none` sends text prompts unchanged."""
