"""The `reward_model` built-in: a sequence-classification model that scores one group per call."""

from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import logging

from grpojob.platforms.registry import get_platform
from grpojob.types import Message
from grpojob.utils.hub import resolve_model_directory
from grpojob_api.spec.model import ModelSpec


class RewardModel:
    """Scores with the model's single logit or, if it has several classes, with the probability of class `label`."""

    def __init__(
        self,
        model: str,
        revision: str = "main",
        label: str | None = None,
        batchSize: int = 16,  # noqa: N803
    ) -> None:
        logging.disable_progress_bar()
        model_directory = resolve_model_directory(ModelSpec(name=model, revision=revision), field="options.model")
        platform = get_platform()
        loaded: Any = AutoModelForSequenceClassification.from_pretrained(
            model_directory,
            dtype=torch.bfloat16 if platform.is_gpu else torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
        )
        classifier, loading_info = loaded
        if missing_keys := sorted(loading_info["missing_keys"]):  # these weights would be randomly initialized
            raise ValueError(f"options.model {model} is not a trained reward model: it has no {missing_keys[0]}")
        self._model = classifier.to(platform.device).eval()
        config = self._model.config
        self._class_index = {name: index for index, name in config.id2label.items()}.get(label)
        if config.num_labels > 1 and self._class_index is None:
            raise ValueError(f"options.label is {label!r}; set it to one of {', '.join(config.id2label.values())}")
        # Truncate on the left, because the response is at the end of the conversation.
        self._tokenizer = AutoTokenizer.from_pretrained(
            model_directory, trust_remote_code=False, truncation_side="left", padding_side="right"
        )
        self._max_length = min(
            self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 1 << 20
        )
        # The model locates the last token by its own pad id, so batching requires the tokenizer to use the same id.
        can_pad = config.pad_token_id is not None and config.pad_token_id == self._tokenizer.pad_token_id
        self._batch_size = batchSize if can_pad else 1

    def __call__(
        self, completions: list[Any], messages: list[list[Message]], turns: list[list[Message]], response: list[str]
    ) -> list[float]:
        """Return a score per episode of a group. The unused `completions` parameter selects the batched convention."""
        chats = [
            [*conversation[: len(conversation) - len(episode_turns)], {"role": "assistant", "content": text}]
            for conversation, episode_turns, text in zip(messages, turns, response, strict=True)
        ]
        batches = (chats[start : start + self._batch_size] for start in range(0, len(chats), self._batch_size))
        return [score for batch in batches for score in self._score_batch(batch)]

    @torch.no_grad()
    def _score_batch(self, chats: list[list[Message]]) -> list[float]:
        tokenizer = self._tokenizer
        options = {
            "padding": len(chats) > 1,
            "truncation": True,
            "max_length": self._max_length,
            "return_tensors": "pt",
        }
        if tokenizer.chat_template:
            inputs = tokenizer(
                tokenizer.apply_chat_template(chats, tokenize=False), add_special_tokens=False, **options
            )
        else:
            prompts = ["\n\n".join(message["content"] for message in chat[:-1]) for chat in chats]
            inputs = tokenizer(prompts, [chat[-1]["content"] for chat in chats], **options)
        logits = self._model(**inputs.to(self._model.device)).logits.float()
        return list((logits[:, 0] if logits.shape[1] == 1 else logits.softmax(-1)[:, self._class_index]).tolist())
