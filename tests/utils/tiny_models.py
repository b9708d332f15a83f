"""Tiny randomly initialized models, a byte-level tokenizer, and a manifest and project directory to train them."""

import json
import subprocess
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from grpojob_api.spec.job import Spec

REPOSITORY_ROOT = Path(__file__).parents[2]
EXAMPLE_MANIFESTS = sorted(REPOSITORY_ROOT.glob("examples/*/job.yaml"))
GRPOJOB_EXECUTABLE = Path(sys.executable).with_name("grpojob")
BOS_TOKEN_ID = 0
EOS_TOKEN_ID = 1
VOCAB_SIZE = 272  # padded beyond the tokenizer's 258, like a real LM head
SLIDING_WINDOW = 5

BASE_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": BOS_TOKEN_ID,
    "eos_token_id": EOS_TOKEN_ID,
    "pad_token_id": EOS_TOKEN_ID,
    "initializer_range": 0.15,  # the default of 0.02 gives logits that barely depend on the context
}
_GROUPED_QUERY_CONFIG = {"num_key_value_heads": 1, "head_dim": 32}
_SLIDING_WINDOW_CONFIG = {"sliding_window": SLIDING_WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
PREFIX_SHARING_ARCHITECTURES = {
    "llama": _GROUPED_QUERY_CONFIG | {"tie_word_embeddings": True},
    "qwen3": _GROUPED_QUERY_CONFIG,
    "gemma3_text": _GROUPED_QUERY_CONFIG | _SLIDING_WINDOW_CONFIG,
    "gpt2": {},
}
NO_PREFIX_SHARING_ARCHITECTURES = {
    "gemma2": _GROUPED_QUERY_CONFIG | _SLIDING_WINDOW_CONFIG,  # soft-capped attention
    "lfm2": _GROUPED_QUERY_CONFIG | {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
}
ARCHITECTURES = PREFIX_SHARING_ARCHITECTURES | NO_PREFIX_SHARING_ARCHITECTURES

_CHAT_TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant{{ suffix }}: {% endif %}"
)
REWARDS_SOURCE = """
def letters(response):
    return sum(char.isascii() and char.isalpha() for char in response) / 8
"""


def build_model(architecture="llama", seed=0, **config_overrides):
    """Return a float32 model in eval mode. This reseeds torch's global generator."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(architecture, **BASE_CONFIG | ARCHITECTURES[architecture] | config_overrides)
    return AutoModelForCausalLM.from_config(config).eval()


def build_tokenizer(chat_template=_CHAT_TEMPLATE):
    """Return a tokenizer with one token per byte, plus BOS and EOS."""
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: token_id for token_id, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS_TOKEN_ID)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


def save_model(directory, architecture="llama", **config_overrides):
    """Save a model and the tokenizer, and return `directory`."""
    build_model(architecture, **config_overrides).save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    return directory


def deep_merge(base, overrides):
    """Merge nested dicts. Any other value in `overrides`, a list included, replaces the one in `base`."""
    if not (isinstance(base, dict) and isinstance(overrides, dict)):
        return overrides
    return base | {key: deep_merge(base.get(key), value) for key, value in overrides.items()}


def build_manifest(name="tiny", **spec_overrides):
    """Return the manifest of a three-step job on the files of a `Project`."""
    spec = {
        "model": {"name": "model"},
        "data": {"train": {"path": "train.jsonl"}},
        "rollout": {"groupSize": 4, "sampling": {"maxNewTokens": 8}},
        "judgers": [{"name": "letters", "handler": {"python": "rewards.py:letters"}}],
        "trainer": {"steps": 3, "promptsPerStep": 2, "learningRate": 1e-3},
    }
    header = {"apiVersion": "grpojob.dev/v1alpha1", "kind": "GRPOJob", "metadata": {"name": name}}
    return header | {"spec": deep_merge(spec, spec_overrides)}


def build_spec(**spec_overrides):
    return Spec.model_validate(build_manifest(**spec_overrides)["spec"])


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


class Project:
    """A user's project directory, with a model, seven training rows, a reward function and a manifest."""

    def __init__(self, directory, model_directory):
        self.directory = directory
        self.output_directory = directory / "out"
        directory.mkdir()
        (directory / "model").symlink_to(model_directory)
        (directory / "rewards.py").write_text(REWARDS_SOURCE)
        rows = [{"prompt": f"What is {index} + 1?", "answer": index + 1} for index in range(7)]
        write_jsonl(directory / "train.jsonl", rows)
        self.write_manifest()

    def write_manifest(self, **spec_overrides):
        """Replace job.yaml. The overrides of earlier calls do not carry over."""
        (self.directory / "job.yaml").write_text(json.dumps(build_manifest(**spec_overrides)))

    def build_command(self, subcommand, *arguments):
        """Return the argv of `grpojob SUBCOMMAND job.yaml`. `run` writes to `output_directory` by default."""
        needs_output = subcommand == "run" and "--output" not in arguments
        output_arguments = ["--output", self.output_directory] if needs_output else []
        command = (GRPOJOB_EXECUTABLE, subcommand, self.directory / "job.yaml", *output_arguments, *arguments)
        return [str(argument) for argument in command]

    def run_command(self, subcommand, *arguments, expected_exit_code=0, prefix=(), **run_options):
        """Run a subcommand in a subprocess, under the wrapper command `prefix`, and assert its exit code."""
        command = [*prefix, *self.build_command(subcommand, *arguments)]
        result = subprocess.run(command, capture_output=True, text=True, **run_options)
        assert result.returncode == expected_exit_code, result.stdout + result.stderr
        return result

    def read_records(self, relative_path="metrics.jsonl"):
        return read_jsonl(self.output_directory / relative_path)
