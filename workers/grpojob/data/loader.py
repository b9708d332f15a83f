"""The training and evaluation prompts of a job."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from grpojob.data.dataset import RowDataset
from grpojob.data.prompts import Prompt, build_prompts
from grpojob.data.sampler import MixtureSampler, SamplerState, SourceDraw
from grpojob.data.schema import Row
from grpojob.errors import UserError
from grpojob.tokenization.model_info import load_model_info
from grpojob.tokenization.multimodal import MultimodalProcessor
from grpojob.tokenization.template_loader import load_template_and_parser
from grpojob.tokenization.tool_formats import ToolSchema
from grpojob.utils.hub import supports_images
from grpojob_api.enums import Split
from grpojob_api.spec.job import Spec

log = logging.getLogger(__name__)

# Tokenizing a million rows takes minutes, so only a sample is tokenized at startup, and other rows when drawn.
PREVIEW_ROWS = 2000
_PREVIEW_ROWS_WITH_IMAGES = 64
_DEFAULT_AGENT_CONTEXT_TOKENS = 32768  # if neither the spec nor the model's config sets a limit


@dataclass(frozen=True)
class PromptBatch:
    """Training prompts, and the rows that were read to obtain them."""

    prompts: list[Prompt]
    source_draws: list[SourceDraw]
    """One entry per prompt."""

    @property
    def dropped_count(self) -> int:
        """The number of rows that were read and dropped."""
        return sum(len(draw.sequence_indices) - 1 for draw in self.source_draws)


class PromptLoader:
    """Owns a job's datasets, tokenizer and chat template, and turns rows into prompts that offer `tools`.

    The constructor validates every row, and tokenizes the evaluation rows and a sample of each training source. It
    raises UserError if the data, the model's files or the template are invalid, or if a row has images that the model
    or the engine does not support.
    """

    def __init__(self, spec: Spec, tools: list[ToolSchema], *, engine_supports_images: bool = True) -> None:
        self.spec = spec
        self._tools = tools

        sources = [spec.data.train, *spec.data.mix]
        self.train_datasets: list[RowDataset] = []
        for source in sources:
            first_id = sum(map(len, self.train_datasets))
            self.train_datasets.append(RowDataset(spec.data, source, Split.TRAIN, first_id=first_id))
        self.eval_datasets = [RowDataset(spec.data, spec.data.eval, Split.EVAL)] if spec.data.eval else []
        self.sampler = MixtureSampler(
            sizes=[len(dataset) for dataset in self.train_datasets],
            weights=[source.weight for source in sources],
            seed=spec.seed,
            shuffle=spec.data.shuffle,
        )

        self.model = load_model_info(spec.model)
        self.multimodal_processor = self._load_multimodal_processor(engine_supports_images)
        if self.multimodal_processor:
            tokenizer = self.model.tokenizer
            tokenizer.chat_template = self.multimodal_processor.processor.chat_template or tokenizer.chat_template
            self.model = replace(self.model, requires_content_parts=True)
        self.chat_template, self.parser = load_template_and_parser(
            self.model,
            spec.rollout.chat_template_kwargs,
            spec.model.chat_template,
            has_agent=spec.rollout.agent is not None,
        )
        self.context_tokens = self._compute_context_tokens()
        self._max_prompt_tokens = min(spec.data.max_prompt_tokens, self.context_tokens - 1)

        preview_count = _PREVIEW_ROWS_WITH_IMAGES if self.multimodal_processor else PREVIEW_ROWS
        previews = [self._tokenize_sample(dataset, preview_count) for dataset in self.train_datasets]
        self.first_prompt = previews[0][0]
        self.eval_prompts = [
            prompt for dataset in self.eval_datasets for prompt in self._tokenize_sample(dataset, len(dataset))
        ]

    @property
    def datasets(self) -> list[RowDataset]:
        """The training datasets, followed by the evaluation datasets."""
        return self.train_datasets + self.eval_datasets

    @property
    def eval_row_count(self) -> int:
        """The number of evaluation rows, including those whose prompts were dropped."""
        return sum(map(len, self.eval_datasets))

    @property
    def chat_template_override(self) -> str | None:
        """The content of the file that `model.chatTemplate` names, if it names one."""
        source = self.chat_template.source
        return source if self.spec.model.chat_template and isinstance(source, str) else None

    @property
    def resolved_spec(self) -> Spec:
        """The spec, with `rollout.maxContextTokens` set to the length that the data and the model allow."""
        rollout = self.spec.rollout.model_copy(update={"max_context_tokens": self.context_tokens})
        return self.spec.model_copy(update={"rollout": rollout})

    def draw_prompts(self, state: SamplerState, count: int | None = None) -> PromptBatch:
        """Return the next `count` training prompts, by default `trainer.promptsPerStep`, and advance `state`.

        A row whose prompt is too long or cannot be built is dropped, and replaced by the next row of its source.
        """
        count = count or self.spec.trainer.prompts_per_step
        source_draws = [SourceDraw(self.sampler.draw_source_index(state)) for _ in range(count)]
        return PromptBatch([self._draw_prompt(state, draw) for draw in source_draws], source_draws)

    def get_identity(self) -> dict[str, Any]:
        """Return the values that must be unchanged when a run resumes, by spec field."""
        spec = self.spec
        lora = spec.trainer.lora
        return {
            "model.name": spec.model.name,
            "model.revision": spec.model.revision,
            "data.train": self.train_datasets[0].fingerprint,
            "data.mix": [dataset.fingerprint for dataset in self.train_datasets[1:]],
            "data.shuffle": spec.data.shuffle,
            "seed": spec.seed,
            "trainer.lora": lora and [lora.rank, lora.alpha, sorted(lora.target_modules)],
        }

    def _draw_prompt(self, state: SamplerState, draw: SourceDraw) -> Prompt:
        """Read rows until one yields a prompt. This terminates, because startup found such a row in every source."""
        dataset = self.train_datasets[draw.source_index]
        while True:
            draw.sequence_indices.append(state.get_next_index(draw.source_index))
            row_index = self.sampler.draw_row_index(state, draw.source_index)
            try:
                if prompts := self._build_prompts([dataset[row_index]]):
                    return prompts[0]
            except UserError as error:  # not fatal: editing the row would change the fingerprint and prevent a resume
                log.warning("dropped %s", error)

    def _tokenize_sample(self, dataset: RowDataset, max_count: int) -> list[Prompt]:
        """Return the prompts of up to `max_count` evenly spaced rows. Raise UserError if all are too long."""
        row_count = min(max_count, len(dataset))
        prompts = self._build_prompts(list(dataset.sample_evenly(row_count)))
        message = (
            f"{dataset.path}: {row_count - len(prompts)} of {row_count} prompts"
            f"{'' if row_count == len(dataset) else ' sampled'} are over {self._max_prompt_tokens} tokens "
            "(data.maxPromptTokens, or the context length minus 1)"
        )
        if not prompts:
            raise UserError(message)
        if len(prompts) < row_count:
            log.warning("%s, and are dropped", message)
        return prompts

    def _build_prompts(self, rows: list[Row]) -> list[Prompt]:
        return build_prompts(rows, self.chat_template, self._tools, self._max_prompt_tokens, self.multimodal_processor)

    def _load_multimodal_processor(self, engine_supports_images: bool) -> MultimodalProcessor | None:
        """Load the model's processor if any row has images."""
        location = next(filter(None, (dataset.first_image_location for dataset in self.datasets)), None)
        if not location:
            return None
        if not supports_images(self.model.config):
            raise UserError(
                f"{location} has images (data.imageField), and {self.spec.model.name} takes only text; "
                "use a vision-language model, or set data.imageField: none"
            )
        if not engine_supports_images:
            raise UserError(
                f"{location} has images, which only the transformers engine and vLLM workers support; "
                "change rollout.engine, or set data.imageField: none"
            )
        return MultimodalProcessor(self.model.directory)

    def _compute_context_tokens(self) -> int:
        """Return the maximum length of an episode, which is the context length that an engine must support."""
        spec = self.spec
        limits = [limit for limit in (spec.rollout.max_context_tokens, self.model.context_tokens) if limit]
        if spec.rollout.agent:
            return min(limits, default=_DEFAULT_AGENT_CONTEXT_TOKENS)
        max_new_tokens = max(
            spec.rollout.sampling.max_new_tokens,
            spec.eval_sampling.max_new_tokens,
            *(dataset.max_new_tokens for dataset in self.datasets),
        )
        return min([*limits, spec.data.max_prompt_tokens + max_new_tokens])
