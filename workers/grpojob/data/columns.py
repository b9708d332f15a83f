"""Resolution of a record's column names to their roles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

GYM_COLUMN = "responses_create_params"
_DEFAULT_PROMPT_FIELD = "prompt"
_DEFAULT_IMAGE_FIELD = "images"
_MODEL_INPUT_NAMES = frozenset(
    name
    for group in (
        "prompt question problem query instruction instructions input context passage documents choices options",
        "system system_prompt system_message messages conversation conversations history chat_template_kwargs",
        "image images image_url image_path video videos audio audios tools functions sampling",
    )
    for name in group.split()
)


@dataclass(frozen=True, slots=True)
class ColumnNames:
    """The key of each role in a record, or None if the record has no such column."""

    prompt: str | None
    answer: str | None
    images: str | None
    single_image: str | None
    """TRL's `image`, which is read only while `data.imageField` has its default."""
    tools: str | None
    sampling: str | None
    data_source: str | None
    reward_model: str | None
    gym: str | None
    prefers_gym_input: bool
    """Whether a NeMo Gym row's `input` takes precedence over the prompt column."""
    possible_inputs: tuple[str, ...]
    """The other columns whose names suggest model input."""


def normalize_name(name: str) -> str:
    """Return the form in which `data_source`, `Data Source` and ` data-source` are equal."""
    return "_".join(name.replace("-", " ").casefold().split())


def find_column(names: Sequence[str], expected_name: str) -> str | None:
    """Return the name that matches `expected_name`, exactly or else after `normalize_name`."""
    if expected_name in names:
        return expected_name
    return next((name for name in names if normalize_name(name) == normalize_name(expected_name)), None)


def get_column(record: dict[str, Any], expected_name: str) -> Any:
    """Return the value of the column that `find_column` matches, or None."""
    name = find_column(tuple(record), expected_name)
    return None if name is None else record[name]


def resolve_columns(prompt_field: str, answer_field: str, image_field: str, names: tuple[str, ...]) -> ColumnNames:
    """Assign roles to the column `names`, given the spec's `promptField`, `answerField` and `imageField`."""
    prompt, answer, images = (find_column(names, field) for field in (prompt_field, answer_field, image_field))
    return ColumnNames(
        prompt=prompt,
        answer=answer,
        images=images,
        single_image=find_column(names, "image") if image_field == _DEFAULT_IMAGE_FIELD else None,
        tools=find_column(names, "tools"),
        sampling=find_column(names, "sampling"),
        data_source=find_column(names, "data_source"),
        reward_model=find_column(names, "reward_model"),
        gym=find_column(names, GYM_COLUMN),
        prefers_gym_input=prompt_field == _DEFAULT_PROMPT_FIELD,
        possible_inputs=tuple(
            name
            for name in names
            if normalize_name(name) in _MODEL_INPUT_NAMES and name not in (prompt, answer, images)
        ),
    )


def is_missing(value: Any) -> bool:
    """Return whether `value` is null, blank, or NaN, which is how pandas writes a missing value."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value
