import os
import subprocess

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.utils import tiny_models


def test_demo_downloads_smollm_and_improves_its_addition_reward(tmp_path, tmp_path_factory):
    """The model cache is empty, as on a new machine: a cached model would hide download bugs."""
    model_cache = tmp_path_factory.mktemp("hub")
    environment = os.environ | {"HF_HUB_CACHE": str(model_cache)}
    subprocess.run(
        ["make", "demo", f"ARGS=--output={tmp_path}"], cwd=tiny_models.REPOSITORY_ROOT, env=environment, check=True
    )
    assert any(model_cache.glob("models--*/snapshots/*/model.safetensors"))
    initial_reward, *_, final_reward = (
        record["reward_mean"] for record in tiny_models.read_jsonl(tmp_path / "eval.jsonl")
    )
    assert final_reward >= max(initial_reward + 0.35, 0.55)
    assert max(record["logprob_mismatch_max"] for record in tiny_models.read_jsonl(tmp_path / "metrics.jsonl")) < 1e-3

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    rows = tiny_models.read_jsonl(tiny_models.REPOSITORY_ROOT / "examples/arithmetic/test.jsonl")[:32]
    conversations = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    tokenizer.padding_side = "left"
    inputs = tokenizer.apply_chat_template(conversations, add_generation_prompt=True, padding=True, return_tensors="pt")
    with torch.no_grad():
        completions = model.generate(**inputs, max_new_tokens=16, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    texts = tokenizer.batch_decode(completions, skip_special_tokens=True)
    assert sum(text.rstrip(".").endswith(str(row["answer"])) for text, row in zip(texts, rows, strict=True)) >= 12
