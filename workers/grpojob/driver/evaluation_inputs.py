"""The inputs, other than the trained weights, that determine an evaluation score."""

from grpojob.data.loader import PromptLoader
from grpojob.types import Record
from grpojob.utils.checksums import hash_json
from grpojob.utils.weight_files import get_content_id

_DIGEST_LENGTH = 8


class EvaluationInputs:
    """Digests of an evaluation's inputs. Two scores are comparable only if their digests are equal."""

    def __init__(self, prompt_loader: PromptLoader, rewards_digest: str) -> None:
        spec = prompt_loader.spec
        agent = spec.rollout.agent
        self._row_count = prompt_loader.eval_row_count
        self._sample_count = spec.evaluation.samples
        rows = (prompt.row for prompt in prompt_loader.eval_prompts)
        row_digests = [hash_json([row.messages, row.label, row.columns]) for row in rows]
        settings = [
            spec.evaluation.model_dump(mode="json", exclude={"every_steps"}, exclude_defaults=True),
            spec.eval_sampling.model_dump(mode="json", exclude_defaults=True),
            agent and agent.model_dump(mode="json", exclude={"tools"}, exclude_defaults=True),
            [spec.rollout.chat_template_kwargs, spec.rollout.max_context_tokens, spec.seed],
        ]
        inputs = {
            "model": [spec.model.name, get_content_id(spec.model.revision), prompt_loader.chat_template.source],
            "data.eval": [self._row_count, row_digests],
            "evaluation": settings,
            "judgers": rewards_digest,
        }
        self.digests = {name: hash_json(value)[:_DIGEST_LENGTH] for name, value in inputs.items()}
        """Stored as `inputs` in each line of `eval.jsonl`."""

    def list_changes(self, record: Record) -> list[str]:
        """Return the names of the inputs that differ from those of `record`, a line of `eval.jsonl`."""
        if stored_digests := record.get("inputs"):
            return [name for name, digest in self.digests.items() if stored_digests.get(name, digest) != digest]
        # A line without digests shows only the size of its evaluation set.
        evaluated_row_count = self._row_count - record.get("dropped_prompts", 0)
        return [] if record.get("episodes") == evaluated_row_count * self._sample_count else ["data.eval"]
