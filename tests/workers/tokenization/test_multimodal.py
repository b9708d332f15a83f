"""Prompts with images: sources, preprocessing, sampling and training."""

import asyncio
import base64
import contextlib
import io

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from grpojob.data.loader import PromptLoader
from grpojob.driver import job
from grpojob.driver.runtime import JobRuntime
from grpojob.planning.placement import Placement
from grpojob.tokenization.multimodal import open_images
from tests.utils import reference, tiny_models, vision_models

LOOP = """
async def chat(generate, messages):
    for _ in range(2):
        messages += [await generate(messages, stop=list("abcdefghijklmnop"), max_new_tokens=40)]
        messages += [{"role": "user", "content": "More."}]
"""


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return vision_models.save_llava(tmp_path_factory.mktemp("llava"))


@pytest.fixture
def project(tmp_path, llava):
    image_project = tiny_models.Project(tmp_path / "project", llava)
    for seed in range(2):
        (image_project.directory / f"{seed}.png").write_bytes(vision_models.create_png(seed))
    rows = [{"prompt": "Find x.", "images": [f"{seed}.png"]} for seed in range(2)]
    tiny_models.write_jsonl(image_project.directory / "train.jsonl", [*rows, {"prompt": "No picture."}])
    image_project.write_manifest(trainer={"promptsPerStep": 3})
    return image_project


def test_all_image_source_forms_yield_the_same_prompt(project, monkeypatch):
    monkeypatch.chdir(project.directory)
    file, text = vision_models.create_png(0), {"type": "text", "text": "Find x."}
    url = f"data:image/png;base64,{base64.b64encode(file).decode()}"

    responses_text = text | {"type": "input_text"}

    def build_messages(image):
        return [{"role": "user", "content": [image, text]}]

    rows = [
        {"prompt": "Find x.", "images": "0.png"},
        {"prompt": "<image>Find x.", "images": [url]},
        {"prompt": "Find x.", "image": "0.png"},
        {"prompt": build_messages({"type": "image"}), "image": {"path": "0.png"}, "images": None},
        {"prompt": "Find x.", "Images": '["0.png"]'},
        {"prompt": [{"role": "user", "content": [{"type": "input_image", "image_url": url}, responses_text]}]},
        {"prompt": build_messages({"type": "image"}), "images": [{"path": "0.png"}]},
        {"prompt": build_messages({"type": "image", "image": "0.png"})},
        {"prompt": build_messages({"type": "image_url", "image_url": {"url": url}})},
    ]
    tiny_models.write_jsonl(project.directory / "train.jsonl", rows)
    verl = {"prompt": [{"role": "user", "content": "<image>Find x."}], "images": [{"bytes": file, "path": None}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([verl]), "verl.parquet")
    loader = PromptLoader(tiny_models.build_spec(data={"eval": {"path": "verl.parquet"}}), [])
    prompts = loader.draw_prompts(loader.sampler.create_state(), len(rows)).prompts + loader.eval_prompts
    assert {(loader.model.decode(prompt.tokens.tolist()), prompt.images.files) for prompt in prompts} == {
        (f"<s>user: {'<image>' * 4}Find x.\nassistant: ", (file,))
    }
    assert all(prompt.row.messages == build_messages({"type": "image"}) for prompt in prompts)


def test_each_completion_is_sampled_with_the_image_of_its_row(project, llava, monkeypatch):
    monkeypatch.chdir(project.directory)

    async def collect_first_step():
        spec = tiny_models.build_spec(trainer={"promptsPerStep": 2}, data={"shuffle": False})
        async with JobRuntime(spec, Placement()) as runtime:
            loader = await runtime.create_prompt_loader()
            collector = await job.start_collector(loader, runtime)
            return await collector.collect_step(1)

    episodes = asyncio.run(collect_first_step()).episodes
    for episode in [episode for episode in episodes if not episode.stop_reason.is_infrastructure_failure][::3]:
        matching_logprobs, mismatched_logprobs = (
            vision_models.compute_reference_logprobs(
                llava, episode.messages[:1], [vision_models.create_png(seed)], episode.completion_ids
            )
            for seed in (episode.group, 1 - episode.group)
        )
        reported = reference.get_reported_logprobs(episode.segments[0])
        assert np.abs(matching_logprobs - reported).max() < 1e-4 < np.abs(mismatched_logprobs - reported).max()


@pytest.mark.parametrize("rollout", [{}, {"agent": {"python": "loop.py:chat"}, "enforceMonotonicity": False}])
@pytest.mark.e2e
def test_run_trains_the_vision_tower_and_continues_after_a_sampled_placeholder(project, grpojob, llava, rollout):
    (project.directory / "loop.py").write_text(LOOP)
    project.write_manifest(rollout=rollout | {"groupSize": 16}, trainer={"promptsPerStep": 3, "steps": 2})
    grpojob("run")
    assert all(line["grad_norm"] > 0 and line["logprob_mismatch_max"] < 1e-4 for line in project.read_records())
    episodes = [episode for step in (1, 2) for episode in project.read_records(f"rollouts/step-00000{step}.jsonl")]
    assert {episode.get("error") for episode in episodes} == {None, "the model sampled an image placeholder"}
    trained, base = (
        AutoModelForImageTextToText.from_pretrained(path) for path in (project.output_directory / "model", llava)
    )
    assert not torch.equal(*(next(model.model.vision_tower.parameters()) for model in (trained, base)))
    with contextlib.chdir(project.directory):
        assert "<image><image>" in grpojob("validate", "--set=model.name=out/model").stdout


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Hi", "images": ["absent.png"]}, "line 1: cannot use its images: [Errno 2]"),
        ({"prompt": "Hi", "images": ["rewards.py"]}, "line 1: cannot use its images: cannot identify"),
        ({"prompt": "Hi", "images": ["https://example.invalid/a.png"]}, "HTTP URLs are not fetched"),
        ({"prompt": "<image><image>", "images": ["0.png"]}, "line 1: the prompt has 2 image placeholders"),
    ],
)
def test_invalid_image_error_names_the_row_and_cause(project, grpojob, row, message):
    tiny_models.write_jsonl(project.directory / "train.jsonl", [row])
    assert message in grpojob("validate", expected_exit_code=2).stderr


def test_images_are_rejected_if_the_model_or_engine_cannot_use_them(grpojob, tiny_llama):
    assert "takes only text" in grpojob("validate", f"--set=model.name={tiny_llama}", expected_exit_code=2).stderr
    assert (
        "only the transformers engine and vLLM"
        in grpojob("validate", "--set=rollout.engine=sglang", expected_exit_code=2).stderr
    )


@pytest.mark.parametrize(
    ("file_format", "dtype", "white"),
    [("png", "<u2", 65535), ("tiff", ">u2", 65535), ("ppm", "<u2", 65535), ("tiff", "<i4", 65535), ("tiff", "<f4", 1)],
)
def test_high_bit_depth_image_equals_its_8_bit_version(file_format, dtype, white):
    expected = np.arange(256).reshape(16, 16)
    file = io.BytesIO()
    Image.fromarray((expected * white / 255).astype(dtype)).save(file, file_format)
    (image,) = open_images([file.getvalue()])
    assert np.array_equal(image, np.dstack([expected] * 3))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "I;16"])
def test_transparent_background_becomes_white(mode):
    file = io.BytesIO()
    Image.new(mode, (2, 2)).save(file, "png", **({} if "A" in mode else {"transparency": 0}))
    assert open_images([file.getvalue()])[0].getpixel((0, 0)) == (255, 255, 255)
