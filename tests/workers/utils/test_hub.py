"""Downloads of models and datasets from a loopback hub with injected faults."""

import itertools
import json
import os
import shutil
import time
from types import SimpleNamespace

import datasets
import pytest
from huggingface_hub import HfFileSystem, constants, file_download
from huggingface_hub.utils import _http

from grpojob.data.readers.sources import read_chunks
from grpojob.env_override import MAX_HUB_TIMEOUT_SECONDS, clamp_hub_timeouts
from grpojob.errors import JobError, UserError
from grpojob.utils import hub_retry
from grpojob.utils.hub import pin_revision, resolve_model_directory
from grpojob_api.spec.data import DataSource
from grpojob_api.spec.model import ModelSpec
from tests.utils import tiny_models
from tests.utils.loopback_hub import DROP, STALL, TRUNCATE, LoopbackHub

ROWS = [{"prompt": "1 + 1"}, {"prompt": "2 + 2"}]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Return a directory with a sharded model and a dataset."""
    directory = tmp_path_factory.mktemp("repository")
    tiny_models.build_model().save_pretrained(directory, max_shard_size="150KB")
    tiny_models.build_tokenizer().save_pretrained(directory)
    tiny_models.write_jsonl(directory / "train.jsonl", ROWS)
    return directory


@pytest.fixture
def delays(monkeypatch):
    """Record grpojob's retry delays, and skip huggingface_hub's."""
    recorded_delays = []
    monkeypatch.setattr(hub_retry, "time", SimpleNamespace(sleep=recorded_delays.append))
    for module in (_http, file_download):
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    return recorded_delays


@pytest.fixture
def hub(repository, tmp_path, monkeypatch):
    with LoopbackHub(repository) as server:
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # it is served by another host
        yield server
    HfFileSystem.clear_instance_cache()


def download_model():
    return resolve_model_directory(ModelSpec(name="some/model"))


def download_dataset(split="train"):
    return [record for chunk in read_chunks(DataSource(path="some/rows"), split) for record in chunk.records]


def read_weight_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.safetensors")}


@pytest.mark.parametrize("fault", [DROP, TRUNCATE, 429, 500, 503])
@pytest.mark.parametrize("fault_filter", ["/api/", "GET /some/model/resolve"])
def test_model_download_survives_transient_faults(hub, delays, repository, fault, fault_filter):
    hub.faults, hub.fault_filter = iter([fault] * 3), fault_filter
    assert read_weight_files(download_model()) == read_weight_files(repository)
    assert next(hub.faults, None) is None


@pytest.mark.parametrize(("fault", "fault_filter"), [(DROP, ""), (429, ""), (503, "/api/"), (502, "train.jsonl")])
def test_dataset_download_survives_transient_faults(hub, delays, fault, fault_filter):
    hub.faults, hub.fault_filter = iter([fault] * 3), fault_filter
    assert download_dataset() == ROWS
    assert next(hub.faults, None) is None


@pytest.mark.parametrize("download", [download_model, download_dataset])
@pytest.mark.parametrize("fault", ["refuse", DROP, 429, 503])
def test_persistent_outage_exits_with_1_after_exponential_backoff(hub, delays, download, fault):
    hub.faults = itertools.repeat(fault)
    if fault == "refuse":
        hub.stop_serving()
    with pytest.raises(JobError, match="did not supply it in 6 attempts") as raised:
        download()
    assert raised.value.exit_code == 1
    assert len(delays) == 5
    assert all(2**index <= delay <= 2 ** (index + 1) for index, delay in enumerate(delays))


@pytest.mark.parametrize("download", [download_model, download_dataset])
@pytest.mark.parametrize("status", [401, 403, 404])
def test_client_error_is_a_user_error_without_retries(hub, delays, download, status):
    hub.faults = itertools.repeat(status)
    with pytest.raises(UserError, match=f"HTTP {status}"):
        download()
    assert not delays


@pytest.mark.parametrize("download", [download_model, download_dataset])
def test_offline_mode_is_a_user_error_without_retries(hub, delays, monkeypatch, download):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        download()
    assert not delays


def test_unknown_split_is_a_user_error_without_retries(hub, delays):
    with pytest.raises(UserError, match='Unknown split "absent"'):
        download_dataset("absent")
    assert not delays


@pytest.mark.parametrize(
    ("headers", "expected_seconds"),
    [({"Retry-After": "40"}, 40), ({"Retry-After": "86400"}, 300), ({"RateLimit": '"api";r=0;t=55'}, 55)],
)
@pytest.mark.parametrize("fault_filter", ["/api/", "GET /some/model/resolve"])
def test_rate_limit_delay_is_honored_up_to_a_maximum(hub, delays, fault_filter, headers, expected_seconds):
    hub.faults, hub.fault_filter, hub.fault_headers = iter([429]), fault_filter, headers
    download_model()
    assert delays == [expected_seconds]


@pytest.mark.parametrize("fault", ["refuse", STALL, 503])
@pytest.mark.parametrize("has_file_list", [True, False])
def test_cached_model_is_used_without_retries_only_if_complete(hub, delays, monkeypatch, fault, has_file_list):
    snapshot = download_model()
    if not has_file_list:
        shutil.rmtree(snapshot.parents[1] / "trees")
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.02)
    hub.faults = itertools.repeat(fault)
    if fault == "refuse":
        hub.stop_serving()
    assert download_model() == snapshot
    assert not delays

    max(snapshot.glob("*.safetensors")).unlink()
    with pytest.raises(JobError, match="in 6 attempts"):
        download_model()


def test_huge_timeouts_are_clamped_after_the_library_has_read_them(hub, monkeypatch):
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setenv(name, "1500000000")
        monkeypatch.setattr(constants, name, 1500000000)
    clamp_hub_timeouts()
    assert os.environ["HF_HUB_DOWNLOAD_TIMEOUT"] == str(MAX_HUB_TIMEOUT_SECONDS)
    assert read_weight_files(download_model())
    assert download_dataset() == ROWS


def test_resumed_run_keeps_its_commit_after_main_has_moved(hub, project, grpojob, tmp_path):
    project.write_manifest(model={"name": "some/model"}, trainer={"steps": 2, "lora": {"export": "adapter"}})
    grpojob("run", "--output", "uninterrupted")
    grpojob("run", "--set=trainer.steps=1")
    first_commit = hub.commit
    hub.earlier_commits[first_commit] = hub.directory
    hub.commit, hub.directory = "d" * 40, tiny_models.save_model(tmp_path / "retrained", seed=1)
    assert download_model().name == hub.commit
    grpojob("run")
    assert read_weight_files(project.output_directory / "model") == read_weight_files(tmp_path / "uninterrupted/model")
    assert json.loads((project.output_directory / "model/adapter_config.json").read_text())["revision"] == first_commit


def test_local_weights_that_differ_from_pinned_revision_are_rejected(repository, tmp_path):
    directory = shutil.copytree(repository, tmp_path / "base")
    pinned_model = pin_revision(ModelSpec(name=str(directory)), None)
    shutil.copytree(repository, directory, dirs_exist_ok=True)
    assert resolve_model_directory(pinned_model) == directory
    tiny_models.build_model(seed=1).save_pretrained(directory, max_shard_size="150KB")
    with pytest.raises(UserError, match="differ from those that the run started with"):
        resolve_model_directory(pinned_model)
