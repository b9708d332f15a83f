"""`grpojob plan`, and the checks that `grpojob run` makes before it loads weights."""

import shlex
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
from transformers import AutoConfig

from grpojob.checkpoint.metadata import write_metadata
from grpojob.distributed.ray_utils import ResourceRequest
from grpojob.entrypoints.manifest import load_manifest
from grpojob.errors import UserError
from grpojob.planning.disk import compute_min_new_output_bytes, estimate_output_bytes
from grpojob.planning.model_profile import build_model_profile, get_model_profile, load_model_profile
from grpojob.planning.placement import Placement, create_placement
from grpojob.planning.preflight import check_disk_space, check_rank_memory
from grpojob.planning.requirements import Resource, estimate_requirements
from grpojob.planning.sizes import GIB
from grpojob.tokenization.model_info import ModelInfo, load_model_info
from tests.utils import real_sizes, tiny_models

PARAMETER_COUNT = 7_615_616_512  # of Qwen2.5-7B


def request_gpus(count, **limits):
    return {"resources": {"limits": {"nvidia.com/gpu": count} | limits}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Return the `model` section of a spec, by size. Each directory holds only config.json."""
    root = tmp_path_factory.mktemp("configs")
    for size in ("1.5B", "7B", "32B"):
        real_sizes.build_config(size, dtype="bfloat16").save_pretrained(root / size)
    return {size: {"name": str(root / size)} for size in ("1.5B", "7B", "32B")}


@pytest.fixture(scope="module")
def profile():
    return build_model_profile(real_sizes.build_config("7B", dtype="bfloat16"))


def estimate_components(profile, role, resource, **settings):
    requirements = estimate_requirements(tiny_models.build_spec(**settings), profile, 80 * GIB)
    (requirement,) = (item for item in requirements if (item.role, item.resource) == (role, resource))
    return requirement.components


def test_full_training_of_7b_fits_eight_gpus_and_not_one(project, grpojob, models):
    (project.directory / "train.jsonl").unlink()
    (project.directory / "rewards.py").unlink()
    project.write_manifest(model=models["7B"], trainer=request_gpus(8) | {"promptsPerStep": 128})
    output = grpojob("plan", "--gpu-memory", "80Gi").stdout
    assert f"{PARAMETER_COUNT:,} parameters" in output and output.endswith("The job fits.\n")
    assert "GPU memory was not checked" in grpojob("plan").stdout
    for trainer in (request_gpus(1), {}):
        project.write_manifest(model=models["7B"], trainer=trainer)
        result = grpojob("plan", "--gpu-memory", "80Gi", expected_exit_code=2)
        assert "trainer GPU memory per rank, training" in result.stderr


@pytest.mark.parametrize(
    ("size", "gpu_memory", "settings", "expected_paths"),
    [
        ("7B", "80Gi", {"trainer": request_gpus(1, memory="32Gi")}, ["nvidia.com/gpu", "lora.rank", "cpuOffload"]),
        ("32B", "40Gi", {"trainer": request_gpus(8), "rollout": request_gpus(1)}, ["replicas", "tensorParallel"]),
        ("7B", "80Gi", {"trainer": request_gpus(8, memory="8Gi"), "storage": {"size": "100Gi"}}, ["storage.size"]),
        ("1.5B", "64Gi", {"trainer": {"activationCheckpointing": "never", "promptsPerStep": 256}}, ["Checkpointing"]),
        ("1.5B", "80Gi", {"rollout": {"engineArgs": {"gpu_memory_utilization": 0.9}}}, ["gpu_memory_utilization"]),
        (
            "1.5B",
            "80Gi",
            {"rollout": {"engine": "transformers", "agent": {}}, "trainer": {"promptsPerStep": 32}},
            ["max_num_seqs"],
        ),
    ],
    ids=["trainer-state", "rollout-weights", "limits", "activations", "colocation", "kv-cache"],
)
def test_each_suggestion_makes_the_job_fit(project, grpojob, models, size, gpu_memory, settings, expected_paths):
    project.write_manifest(model=models[size], **settings)
    output = grpojob("plan", "--gpu-memory", gpu_memory, expected_exit_code=2).stdout
    suggestions = [line for line in output.splitlines() if line.strip().startswith("--set")]
    assert [path for path in expected_paths if path not in "".join(suggestions)] == []
    for suggestion in suggestions:
        assert "The job fits." in grpojob("plan", "--gpu-memory", gpu_memory, *shlex.split(suggestion)).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu-memory", "80"], "--gpu-memory is '80'"),
        (["--gpu-memory", "80gigs"], "as in 80Gi"),
        (["--set", "rollout.engine=vllm", "--set", "rollout.tensorParallel=3"], "does not divide 2 attention heads"),
        (["--set", "trainer.lora.targetModules=[query]"], "the model has no linear layer named query"),
        (["--set", "model.name=./missing/a/b"], "model.name"),
        (["--gpu-memory", "8Gi", "--set", "rollout.engineArgs.gpu_memory_utilization=90"], "in (0, 1]"),
    ],
)
def test_error_names_the_invalid_input(grpojob, arguments, message):
    assert message in grpojob("plan", *arguments, expected_exit_code=2).stderr


@pytest.mark.parametrize(("size", "expected"), [("80GiB", "80.0 GiB"), ("81559MiB", "79.6 GiB"), ("80 GB", "74.5 GiB")])
def test_gpu_memory_accepts_common_unit_spellings(grpojob, size, expected):
    assert f"of {expected} (the GPU)" in grpojob("plan", "--gpu-memory", size).stdout


def test_plan_without_limits_reports_that_none_was_checked(grpojob):
    assert grpojob("plan").stdout.splitlines()[-1].startswith("No limit was checked")


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[]",
        '{"model_type": "lla',
        '{"model_type": "llama", "num_attention_heads": 0}',
        '{"model_type": "llama", "vocab_size": "9"}',
        '{"model_type": "llama", "hidden_act": "SILU"}',
    ],
)
def test_error_names_a_malformed_config_file(grpojob, tmp_path, content):
    (tmp_path / "config.json").write_text(content)
    assert "config.json" in grpojob("plan", f"--set=model.name={tmp_path}", expected_exit_code=2).stderr


def test_auto_checkpointing_leaves_memory_for_the_vision_tower():
    text_config = real_sizes.build_config("7B").to_dict() | {"model_type": "qwen2_5_vl_text"}
    vision_config = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
    profile = build_model_profile(
        AutoConfig.for_model("qwen2_5_vl", text_config=text_config, vision_config=vision_config)
    )
    spec = load_manifest(tiny_models.REPOSITORY_ROOT / "examples/geo3k/job.yaml").spec
    assert all(requirement.fits for requirement in estimate_requirements(spec, profile, 80 * GIB))


@pytest.mark.parametrize("architecture", tiny_models.ARCHITECTURES)
def test_profile_matches_the_instantiated_model(architecture):
    model = tiny_models.build_model(architecture)
    profile = build_model_profile(model.config)
    assert profile.parameter_count == profile.text_parameter_count == model.num_parameters()
    assert profile.shares_prefixes == (architecture in tiny_models.PREFIX_SHARING_ARCHITECTURES)
    for settings in ({}, {"trainer": request_gpus(2)}, {"trainer": request_gpus(1), "rollout": request_gpus(1)}):
        assert all(item.fits for item in estimate_requirements(tiny_models.build_spec(**settings), profile, 80 * GIB))


def test_profile_takes_the_maximum_of_a_per_layer_config_field():
    config = AutoConfig.for_model("gemma4_text", num_hidden_layers=6)
    head_sizes = {layer_config.head_dim for layer_config in config.per_layer_config}
    assert len(head_sizes) > 1
    assert build_model_profile(config).dimensions.query == config.num_attention_heads * max(head_sizes)


def test_vision_tower_counts_toward_the_estimate_and_not_the_minimum():
    text_config = real_sizes.build_config("1.5B", num_hidden_layers=2).to_dict()
    vision = build_model_profile(AutoConfig.for_model("llava", text_config=text_config))
    text = build_model_profile(real_sizes.build_config("1.5B", num_hidden_layers=2))
    assert vision.parameter_count - vision.text_parameter_count > 300_000_000  # CLIP ViT-L/14
    vision_memory, text_memory = (
        estimate_components(profile, "trainer", Resource.TRAINING_GPU, trainer=request_gpus(1))
        for profile in (vision, text)
    )
    assert sum(vision_memory.values()) > sum(text_memory.values()) + 16 * 300_000_000
    min_checkpoint_bytes = 4 * vision.parameter_count + 8 * vision.text_parameter_count
    assert (
        compute_min_new_output_bytes(tiny_models.build_spec(), vision, [])
        == min_checkpoint_bytes + 4 * vision.parameter_count
    )


def test_model_copies_are_counted_where_they_reside(profile):
    sharded = {"trainer": request_gpus(8), "rollout": {"engine": "transformers"}, "algorithm": {"klCoef": 0.1}}
    gpu = estimate_components(profile, "trainer", Resource.TRAINING_GPU, **sharded)
    assert gpu["transformers engine's weights"] == 8 * gpu["KL reference"] == 2 * PARAMETER_COUNT

    offloaded = {"trainer": request_gpus(2) | {"cpuOffload": True}}
    assert "weights" not in estimate_components(profile, "trainer", Resource.TRAINING_GPU, **offloaded)
    host = estimate_components(profile, "trainer", Resource.HOST_MEMORY, **offloaded)
    assert host["weights"] + host["gradients"] + host["optimizer state"] == 16 * PARAMETER_COUNT

    rollout = request_gpus(28) | {"tensorParallel": 28, "agent": {}}
    worker = estimate_components(profile, "rollout", Resource.ENGINE_GPU, rollout=rollout)
    assert worker["weights"] == 2 * PARAMETER_COUNT // 28
    # 28 layers; a key and a value; one of the 4 key heads, since a head is never split; 128 bfloat16 elements.
    assert worker["KV cache for 32,768 tokens"] == 32768 * 28 * 2 * 128 * 2

    download = estimate_components(profile, "rollout", Resource.LOCAL_DISK, rollout=rollout, model={"name": "a/b"})
    assert download == {"downloaded model": 2 * PARAMETER_COUNT}


@pytest.mark.parametrize("trainer", [{}, {"lora": {"rank": 4}}])
def test_disk_estimates_bound_the_output_size_of_a_run(project, grpojob, trainer):
    settings = {"model": {"name": str(project.directory / "model")}, "trainer": trainer | {"steps": 1}}
    project.write_manifest(**settings)
    grpojob("run")
    tensor_bytes = sum(path.stat().st_size for path in project.output_directory.rglob("*.safetensors"))
    spec = tiny_models.build_spec(**settings)
    min_bytes = compute_min_new_output_bytes(spec, build_model_profile(tiny_models.build_model().config), [])
    assert 0.9 * tensor_bytes < min_bytes <= tensor_bytes
    assert sum(path.stat().st_size for path in project.output_directory.rglob("*")) < estimate_output_bytes(spec)


@pytest.mark.parametrize(
    ("steps", "checkpoint_steps", "bytes_per_parameter"),
    [
        (50, [], 12 + 4),
        (100, [], 2 * 12 + 4),
        (101, [], 3 * 12),
        (200, [50], 2 * 12),
        (200, [50, 100], 12),
        (100, [60], 12 + 4),
        (100, [50, 100], 4),
    ],
)
def test_existing_checkpoints_count_as_available_space(profile, steps, checkpoint_steps, bytes_per_parameter):
    spec = tiny_models.build_spec(trainer={"steps": steps}, checkpoint={"everySteps": 50, "keep": 2})
    assert compute_min_new_output_bytes(spec, profile, checkpoint_steps) == bytes_per_parameter * PARAMETER_COUNT


def set_free_disk_bytes(monkeypatch, free_bytes):
    usage = SimpleNamespace(total=1000 * GIB, free=free_bytes)
    monkeypatch.setattr("grpojob.planning.preflight.shutil.disk_usage", lambda path: usage)


def test_run_rejects_a_full_disk_before_it_reads_weights(project, grpojob, monkeypatch):
    (project.directory / "model").unlink()
    tiny_models.build_model().config.save_pretrained(project.directory / "model")
    tiny_models.build_tokenizer().save_pretrained(project.directory / "model")
    set_free_disk_bytes(monkeypatch, 100_000)
    assert "of free disk space in" in grpojob("run", expected_exit_code=2).stderr


def test_download_counts_only_on_one_machine_and_until_it_is_cached(tmp_path, monkeypatch):
    snapshot = tmp_path / "models--a--b" / "snapshots" / "commit"
    snapshot.mkdir(parents=True)
    model = ModelInfo(None, frozenset(), None, real_sizes.build_config("7B"), snapshot)
    spec = tiny_models.build_spec(model={"name": "a/b"}, trainer={"lora": {"export": "adapter"}})
    set_free_disk_bytes(monkeypatch, 10 * GIB)
    with pytest.raises(UserError, match=r"download 14\.2 GiB.*HF_HOME"):
        check_disk_space(spec, model, Placement(), tmp_path, [])
    check_disk_space(spec, model, Placement(address="127.0.0.1"), tmp_path, [])
    (snapshot / "model.safetensors").touch()
    check_disk_space(spec, model, Placement(), tmp_path, [])


def test_memory_check_rejects_only_state_that_cannot_fit_the_gpu(models, monkeypatch, tmp_path):
    spec = tiny_models.build_spec(model=models["7B"], rollout={"engine": "vllm"})
    placement = create_placement(spec, trainers=[], rollouts=[ResourceRequest("rollout", 1)])
    check_memory = partial(check_rank_memory, spec, machine_bytes=64 * GIB, gpu_bytes=100 * GIB)
    with pytest.raises(UserError, match=r"at least 113\.5 GiB of GPU memory.*--gpu-memory 100Gi"):
        check_memory(placement, None)
    check_memory(replace(placement, is_training=False), None)
    write_metadata(tmp_path, {"step": spec.trainer.steps})
    check_memory(placement, tmp_path)  # a finished run only exports
    check_memory(replace(placement, trainers=[ResourceRequest("trainer", 1)] * 2), None)

    warnings = []
    monkeypatch.setattr("grpojob.planning.preflight.log.warning", lambda message, *args: warnings.append(message))
    check_memory(placement, None, gpu_bytes=114 * GIB)
    assert len(warnings) == 1 and "may run out of memory" in warnings[0]


def test_memory_check_rejects_offloaded_state_above_the_pod_memory_limit(models):
    spec = tiny_models.build_spec(model=models["7B"], trainer=request_gpus(2, memory="64Gi") | {"cpuOffload": True})

    def check_memory(pods, address):
        trainers = [ResourceRequest("trainer", 1, pod) for pod in pods]
        placement = create_placement(spec, trainers=trainers, rollouts=[], address=address)
        check_rank_memory(spec, placement, None, machine_bytes=512 * GIB, gpu_bytes=80 * GIB)

    with pytest.raises(UserError, match=r"113\.5 GiB of host memory.*has 64\.0 GiB"):
        check_memory(["a", "a"], "127.0.0.1")
    check_memory(["a", "a", "b", "b"], "127.0.0.1")
    check_memory([None, None], address=None)  # pod limits do not apply on one machine


def test_insufficient_host_memory_fails_run_and_permits_eval(project, grpojob, monkeypatch):
    project.write_manifest(data={"eval": {"path": "train.jsonl"}})
    memory = psutil.virtual_memory()._replace(total=8 * tiny_models.build_model().num_parameters())
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))
    assert "of host memory for the trainer" in grpojob("run", expected_exit_code=2).stderr
    grpojob("eval")


def test_start_up_checks_share_one_model_profile(project, tmp_path):
    spec = tiny_models.build_spec(model={"name": str(project.directory / "model")})
    assert load_model_profile(spec) is get_model_profile(load_model_info(spec.model).config)
    real_sizes.build_config("7B").save_pretrained(tmp_path / "7B")
    assert (
        load_model_profile(tiny_models.build_spec(model={"name": str(tmp_path / "7B")})).parameter_count
        == PARAMETER_COUNT
    )
