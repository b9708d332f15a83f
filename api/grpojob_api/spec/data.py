"""The `data` section of the spec."""

from pydantic import Field

from grpojob_api.base import Schema
from grpojob_api.spec.fields import Count, NonEmptyString


class DataSource(Schema):
    """One dataset."""

    path: NonEmptyString
    """A .jsonl, .json, .csv or .tsv file, optionally compressed; a .parquet file; a dataset directory; or a hub id."""
    name: NonEmptyString | None = None
    """Configuration name of a dataset directory or hub dataset."""
    split: NonEmptyString | None = None
    """Split of a dataset directory or hub dataset. Unset: `train` for training and `test` for evaluation."""
    data_source: NonEmptyString | None = None
    """The `data_source` of rows that have none. Judgers select rows by it."""
    prompt_field: NonEmptyString | None = None
    """Overrides `data.promptField` for this source."""
    answer_field: NonEmptyString | None = None
    """Overrides `data.answerField` for this source."""


class TrainingSource(DataSource):
    """One dataset of the training mixture."""

    weight: float = Field(1.0, gt=0)
    """Sampling weight. Each source supplies prompts in proportion to its weight, regardless of its size."""


class DataSpec(Schema):
    """The training and evaluation datasets, and their column mapping."""

    train: TrainingSource
    """The training dataset."""
    mix: list[TrainingSource] = Field([], max_length=64)
    """Additional training datasets, which are mixed with `train`."""
    eval: DataSource | None = None
    """The evaluation dataset. Unset: no evaluation."""
    prompt_field: NonEmptyString = "prompt"
    """The column that holds the prompt, as a string or a list of chat messages."""
    answer_field: NonEmptyString = "answer"
    """The column that judgers receive as `label`. For a row without it, verl's `reward_model.ground_truth` is used."""
    image_field: NonEmptyString = "images"
    """The column that holds a row's image or list of images. With the default, a column named `image` is also read."""
    system_prompt: str | None = None
    """System message to prepend to each prompt that has none."""
    max_prompt_tokens: Count = 1024
    """Maximum prompt length, including tool schemas. Longer prompts are dropped and counted, never truncated."""
    shuffle: bool = True
    """Shuffle the training rows in each epoch, deterministically from `seed`."""
