"""Maps the names of the built-in handlers to import paths, so that only a handler's process imports its libraries."""

from typing import NamedTuple


class BuiltinHandler(NamedTuple):
    """The registry entry of one value of `handler.builtin`."""

    import_path: str
    incorrect_score: float | None
    """The score of an incorrect answer. None if a timeout points to a service or a reward model, not the response."""
    label_check: str | None = None
    """The import path of a function that raises ValueError for a label that no response could match."""


_MATH_LABEL_CHECK = f"{__package__}.math_graders:check_label"
_TEXT_LABEL_CHECK = f"{__package__}.labels:reject_missing_value"

URL_HANDLER = f"{__package__}.services:UrlHandler"
BUILTINS = {
    "gsm8k": BuiltinHandler(f"{__package__}.gsm8k:grade_gsm8k", 0.0, f"{__package__}.gsm8k:read_numbers"),
    "math": BuiltinHandler(f"{__package__}.math_graders:grade_math", 0.0, _MATH_LABEL_CHECK),
    "dapo_math": BuiltinHandler(f"{__package__}.math_graders:grade_dapo_math", -1.0, _MATH_LABEL_CHECK),
    "geo3k": BuiltinHandler(f"{__package__}.math_graders:grade_geo3k", 0.0, _MATH_LABEL_CHECK),
    "exact": BuiltinHandler(f"{__package__}.text:grade_exact", 0.0, _TEXT_LABEL_CHECK),
    "regex": BuiltinHandler(f"{__package__}.text:RegexGrader", 0.0, _TEXT_LABEL_CHECK),
    "reward_model": BuiltinHandler(f"{__package__}.reward_model:RewardModel", None),
    "llm": BuiltinHandler(f"{__package__}.services:LlmJudge", None),
    "nemo_gym": BuiltinHandler(f"{__package__}.nemo_gym:NemoGymVerifier", None),
}
