"""A model's tokenizer, stop tokens and configuration, loaded without its weights."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from grpojob.errors import UserError, get_first_line
from grpojob.tokenization.detokenizer import ByteLevelDetokenizer
from grpojob.utils.hub import load_config, resolve_model_directory, supports_images
from grpojob_api.spec.model import ModelSpec

# Building a ByteLevelDetokenizer takes time, which a job with only shorter sequences would not recover.
_MIN_TABLE_DECODE_TOKENS = 256


@dataclass(frozen=True)
class ModelInfo:
    """The parts of a model that the driver needs."""

    tokenizer: Any
    eos_ids: frozenset[int]
    context_tokens: int | None
    """The config's `max_position_embeddings`, if it has one."""
    config: Any = None
    directory: Path = Path()
    requires_content_parts: bool = False
    """Whether the chat template is a processor's, which may skip a message whose content is a string."""

    def decode(self, tokens: NDArray[Any] | list[int], *, keep_special_tokens: bool = True) -> str:
        """Decode `tokens`. An id outside the vocabulary, sampled from a padded output head, decodes to nothing."""
        if len(tokens) >= _MIN_TABLE_DECODE_TOKENS and self._detokenizer:
            return self._detokenizer.decode(tokens, keep_special_tokens=keep_special_tokens)
        text: str = self.tokenizer.decode(
            tokens, skip_special_tokens=not keep_special_tokens, clean_up_tokenization_spaces=False
        )
        return text

    @cached_property
    def _detokenizer(self) -> ByteLevelDetokenizer | None:
        return ByteLevelDetokenizer.from_tokenizer(self.tokenizer)


def load_model_info(model: ModelSpec) -> ModelInfo:
    """Load the tokenizer and configuration of `model`, downloading them if necessary.

    Raise UserError if they are unreadable, or if the model is neither a causal nor a vision-language model.
    """
    directory = resolve_model_directory(model, weights=False)
    from transformers import AutoTokenizer, GenerationConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

    config = load_config(directory, model.name)
    try:
        tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        has_generation_config = (directory / "generation_config.json").exists()
        generation_config = GenerationConfig.from_pretrained(directory) if has_generation_config else None
    except (OSError, ValueError) as error:
        raise UserError(f"model.name: cannot read {model.name}: {get_first_line(error)}") from None
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not supports_images(config):
        raise UserError(f"model.name: {model.name} is a {config.model_type} model, not a causal language model")

    text_config = config.get_text_config()
    eos_ids: set[int] = set()
    for source in (tokenizer, text_config, generation_config):
        token_ids = getattr(source, "eos_token_id", None)
        eos_ids.update([token_ids] if isinstance(token_ids, int) else token_ids or [])
    return ModelInfo(
        tokenizer=tokenizer,
        eos_ids=frozenset(eos_ids),
        context_tokens=getattr(text_config, "max_position_embeddings", None),
        config=config,
        directory=directory,
    )
