"""Complete runs on real vLLM with LoRA, tensor parallelism and images, and a run on a full disk."""

import asyncio
import os
from unittest.mock import patch

import numpy as np
import pytest

from grpojob.distributed.ray_utils import ResourceRequest
from grpojob.driver import job as driver
from grpojob.driver.runtime import JobRuntime
from grpojob.entrypoints.manifest import load_manifest
from grpojob.observability.server import JobMonitor
from grpojob.planning.placement import Placement, create_placement, resolve_local_placement
from grpojob.weight_sync.coordinator import WeightSyncCoordinator
from tests.e2e import jobs, servers
from tests.utils import model_families, reference, tiny_models, vision_models


def run_job(project, resolve_placement=lambda spec: resolve_local_placement(spec, 0)):
    job = load_manifest(project.directory / "job.yaml")
    with patch.dict(os.environ, servers.ENVIRONMENT):
        asyncio.run(driver.run_job(job.spec, resolve_placement(job.spec), project.output_directory, JobMonitor(job)))
    records = project.read_records()
    assert all(record["grad_norm"] > 0 and record["engine_replacements"] == 0 for record in records)
    return records


def test_colocated_vllm_receives_only_the_adapter_and_before_its_first_resumed_rollout(project, monkeypatch):
    monkeypatch.chdir(project.directory)
    monkeypatch.delattr(WeightSyncCoordinator, "_send_buckets")
    trainer = {"lora": {"rank": 4}, "learningRate": 3e-2, "steps": 2}
    project.write_manifest(trainer=trainer)
    run_job(project)
    project.write_manifest(
        trainer=trainer | {"steps": 5}, rollout=jobs.VLLM | {"colocate": True}, algorithm={"klCoef": 0.01}
    )
    records = run_job(project)
    assert all(record["logprob_mismatch_max"] < 1e-3 < record["kl"] for record in records[2:])
    episodes = project.read_records("rollouts/step-000003.jsonl")
    assert {tuple(episode["weight_versions"]) for episode in episodes} == {(2,)}


def test_tensor_parallel_vllm_receives_each_update(project, monkeypatch, tmp_path):
    monkeypatch.chdir(project.directory)
    project.write_manifest(rollout=jobs.VLLM, trainer={"learningRate": 1e-2})
    records = run_job(
        project,
        lambda spec: create_placement(
            spec, trainers=[ResourceRequest("trainer")], rollouts=[ResourceRequest("rollout")], tensor_parallel=2
        ),
    )
    assert all(record["logprob_mismatch_max"] < 1e-3 for record in records)


@pytest.fixture
def image_project(tmp_path, monkeypatch):
    return create_image_project(tmp_path, monkeypatch, vision_models.save_qwen(tmp_path / "qwen"))


def create_image_project(tmp_path, monkeypatch, model_directory):
    project = tiny_models.Project(tmp_path / "geometry", model_directory)
    monkeypatch.chdir(project.directory)
    for seed, size in enumerate([(56, 56), (56, 56), (112, 56)]):
        (project.directory / f"{seed}.png").write_bytes(vision_models.create_png(seed, size))
    rows = [{"prompt": "<image>Find x.", "images": [f"{seed}.png"]} for seed in range(2)]
    rows += [{"prompt": "<image> or <image>?", "images": ["2.png", "0.png"]}, {"prompt": "No picture."}]
    tiny_models.write_jsonl(project.directory / "train.jsonl", rows)
    return project


def test_qwen_vl_logprobs_match_the_reference_model(image_project):
    async def collect_first_step():
        async with JobRuntime(
            tiny_models.build_spec(trainer={"promptsPerStep": 4}, data={"shuffle": False}), Placement()
        ) as runtime:
            prompt_loader = await runtime.create_prompt_loader()
            collector = await driver.start_collector(prompt_loader, runtime)
            return await collector.collect_step(1)

    episodes = {
        episode.group: episode
        for episode in asyncio.run(collect_first_step()).episodes
        if not episode.stop_reason.is_infrastructure_failure
    }
    assert len(episodes) == 4
    for episode in episodes.values():
        (segment,) = episode.segments
        files = segment.images.files if segment.images else ()
        expected = vision_models.compute_reference_logprobs(
            image_project.directory / "model", episode.messages[:1], files, episode.completion_ids
        )
        assert np.abs(expected - reference.get_reported_logprobs(segment)).max() < 1e-4


def test_images_reach_vllm_and_two_trainer_ranks(image_project):
    image_project.write_manifest(rollout=jobs.VLLM, trainer={"promptsPerStep": 4, "learningRate": 1e-2})
    records = run_job(
        image_project,
        lambda spec: create_placement(
            spec, trainers=[ResourceRequest("first"), ResourceRequest("second")], rollouts=[ResourceRequest("rollout")]
        ),
    )
    assert all(record["logprob_mismatch_max"] < 1e-3 and record["unscored"] < 8 for record in records)


def test_gemma_3_vision_checkpoint_trains_on_vllm(tmp_path, monkeypatch):
    project = create_image_project(tmp_path, monkeypatch, model_families.save_checkpoint("gemma3", tmp_path / "gemma"))
    project.write_manifest(rollout=jobs.VLLM, trainer={"promptsPerStep": 4, "learningRate": 1e-2})
    records = run_job(project)
    assert len(records) == 3
    assert all(record["logprob_mismatch_max"] < 1e-3 and record["unscored"] < 8 for record in records)


def test_full_disk_prints_one_message_and_the_same_command_resumes(project):
    """The second checkpoint is triggered by `everySeconds`, which the disk check at start-up cannot predict."""
    project.write_manifest(trainer={"steps": 4}, checkpoint={"everySeconds": 0.001, "keep": 1})
    project.output_directory.mkdir()
    script = """
        mount -t tmpfs -o size=1500k full "$0"; "$@"; echo "exit $?" $(ls -A "$0/checkpoints")
        mount -o remount,size=9m "$0"; "$@"
    """
    result = project.run_command("run", prefix=["unshare", "--mount", "sh", "-c", script, project.output_directory])
    (message,) = result.stderr.splitlines()
    assert "No space left on device" in message
    assert "exit 1 step-000001\n" in result.stdout and "resuming after step 1" in result.stdout
