"""One contract for every real engine and mode, checked against a transformers model with the trainer's weights."""

import asyncio
import os
import re
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from unittest.mock import patch

import numpy as np
import psutil
import pytest
from transformers import AutoModelForCausalLM

from grpojob.agent.episode_runner import EpisodeRunner
from grpojob.data.loader import PromptLoader
from grpojob.distributed.nccl_version import find_nccl_version
from grpojob.distributed.ray_utils import ResourceRequest
from grpojob.driver.runtime import JobRuntime
from grpojob.errors import UserError
from grpojob.models.loader import load_policy
from grpojob.planning.placement import create_placement
from grpojob.rollout.engines.base import EngineConfig
from grpojob.rollout.engines.vllm import build_engine_args
from grpojob.rollout.output_processor import OutputProcessor
from grpojob.rollout.types import GenerationRequest
from grpojob.trainer.trainer import Trainer
from grpojob.weight_sync.sender import WeightSyncTrainerWorker
from grpojob_api.enums import Split
from grpojob_api.spec.sampling import EvalSamplingSpec, RepetitionDetectionSpec, SamplingSpec
from tests.e2e import jobs, servers
from tests.utils import reference, tiny_models
from tests.utils.processes import is_alive, wait_until

CONTEXT_TOKENS = 16384
STOP_IDS = frozenset(range(1, 9))
IMPROBABLE_STOP_IDS = frozenset([tiny_models.EOS_TOKEN_ID])
SAMPLING_SETTINGS = [
    {"temperature": 0.7, "topK": 40, "topP": 0.9, "repetitionPenalty": 1.3},
    {"topP": 0.8},
    {"temperature": 0.7},
    {},
]
# The rollout spec and the number of rollout workers.
MODES = {
    "transformers": ({"engine": "transformers"}, 0),
    "vllm": (jobs.VLLM, 2),
    "sglang": (jobs.SGLANG, 1),
    "vllm-server": ({"engine": "vllm"}, 0),
    "sglang-server": ({"engine": "sglang"}, 0),
}


@dataclass
class EngineHarness:
    """A started job in one of `MODES`, with synchronous access to it."""

    mode: str
    run_coroutine: Callable
    runtime: JobRuntime
    prompt_loader: PromptLoader
    server: servers.InferenceServer | None
    tmp_path_factory: pytest.TempPathFactory
    version: int = 0

    def generate_batch(self, batch):
        async def run_episode(request):
            with self.runtime.rollout.track_episode():
                return await self.runtime.rollout.generate(request)

        async def run_episodes():
            return await asyncio.gather(*map(run_episode, batch))

        return self.run_coroutine(run_episodes())

    def export_model(self):
        model_directory = self.tmp_path_factory.mktemp("export") / "model"
        self.run_coroutine(self.runtime.trainer.export_model(model_directory))
        return model_directory

    def compute_max_mismatch(self, batch, completions, model_directory=None):
        """Return the largest logprob difference from the model in `model_directory`, by default the trainer's."""
        model = AutoModelForCausalLM.from_pretrained(model_directory or self.export_model())
        pairs = zip(batch, completions, strict=True)
        return max(reference.compute_logprob_mismatch(model, *pair, sglang="sglang" in self.mode) for pair in pairs)

    def train_and_update_weights(self, batch, completions):
        stats = self.run_coroutine(self.runtime.trainer.step(reference.build_trajectories(batch, completions)))
        self.version += 1
        self.run_coroutine(self.runtime.weight_sync.update_weights(self.version))
        return stats

    def skip_if_embedded(self):
        if self.mode == "transformers":
            pytest.skip("the embedded engine has no process of its own")


def save_model_and_data(directory):
    """Save a tiny model and one training row, and return the path of the data."""
    model = tiny_models.build_model(max_position_embeddings=CONTEXT_TOKENS)
    # The EOS token is then rarely sampled and never the most probable, so completions can be long.
    model.get_input_embeddings().weight.data[tiny_models.EOS_TOKEN_ID] = 0
    model.save_pretrained(directory)
    tiny_models.build_tokenizer().save_pretrained(directory)
    ignored_defaults = '{"do_sample": true, "top_k": 1, "min_p": 0.5, "temperature": 0.3, "repetition_penalty": 1.5}'
    (directory / "generation_config.json").write_text(ignored_defaults)
    return tiny_models.write_jsonl(directory / "rows.jsonl", [{"prompt": "Hi", "sampling": {"repetitionPenalty": 1.2}}])


@pytest.fixture(scope="module", params=MODES)
def harness(request, tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("model")
    data_path = save_model_and_data(model_directory)
    rollout, worker_count = MODES[request.param]
    server = servers.InferenceServer(rollout["engine"], model_directory) if "server" in request.param else None
    rollout = rollout | ({"endpoints": [server.url], "token": {"env": "ENGINE_KEY"}} if server else {})
    rollout |= {"sampling": {"repetitionPenalty": 1.05, "temperature": 0.9, "maxNewTokens": CONTEXT_TOKENS}}
    spec = tiny_models.build_spec(
        model={"name": str(model_directory)},
        data={"train": {"path": str(data_path)}},
        rollout=rollout,
        trainer={"learningRate": 1e-2},
    ).model_copy(update={"judgers": []})
    placement = create_placement(
        spec,
        trainers=[ResourceRequest(f"trainer-{rank}") for rank in range(2 if worker_count else 0)],
        rollouts=[ResourceRequest(f"rollout-{index}") for index in range(worker_count)],
    )
    with patch.dict(os.environ, servers.ENVIRONMENT, ENGINE_KEY=servers.API_KEY), asyncio.Runner() as runner:
        exit_stack = AsyncExitStack()
        try:
            runtime = runner.run(exit_stack.enter_async_context(JobRuntime(spec, placement)))
            prompt_loader = runner.run(runtime.create_prompt_loader())
            runner.run(runtime.start_judgers())
            runner.run(runtime.start_model(prompt_loader))
            runner.run(runtime.weight_sync.update_weights(0))
            yield EngineHarness(
                mode=request.param,
                run_coroutine=runner.run,
                runtime=runtime,
                prompt_loader=prompt_loader,
                server=server,
                tmp_path_factory=tmp_path_factory,
            )
        finally:
            runner.run(exit_stack.aclose())
            if server:
                server.kill()


def build_requests(sampling, **overrides):
    """Return two requests, one for each replica, for prompts that span 0, 1 and 2 of vLLM's 128-token cache blocks."""
    tokens = np.random.default_rng(0).integers(9, 258, 300, np.int32)
    requests = (
        GenerationRequest(
            prompt=tokens[:length],
            sampling=sampling,
            stop_ids=STOP_IDS,
            seed=index,
            timeout_seconds=60,
            repetition_detection=RepetitionDetectionSpec(enabled=False),
            group=index,
        )
        for index, length in enumerate((2, 2, 150, 150, 300, 300))
    )
    return [replace(request, **overrides) for request in requests]


def build_fixed_length_request(token_count, **overrides):
    """Return a greedy request that ends only after `token_count` tokens."""
    sampling = EvalSamplingSpec(maxNewTokens=token_count, stop=[])
    return build_requests(sampling, stop_ids=IMPROBABLE_STOP_IDS, **overrides)[0]


def list_engine_processes():
    engine_processes = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # the test cluster's short-lived processes are descendants too
            if re.search("VLLM::|sglang::|(vllm|sglang) serve", " ".join(process.cmdline())):
                engine_processes.append(process)
    return engine_processes


def assert_engine_is_idle(harness):
    harness.run_coroutine(asyncio.sleep(2))
    if "sglang" in harness.mode:  # its scheduler busy-waits when idle, so its CPU time is no evidence
        commands = [" ".join(process.cmdline()) for process in list_engine_processes()]
        (port,) = {match[1] for command in commands if (match := re.search(r"--port (\d+)", command))}
        loads = servers.fetch_json(f"http://127.0.0.1:{port}/v1/loads")["loads"]
        assert [load["num_running_reqs"] for load in loads] == [0]
        return
    processes = [psutil.Process(), *list_engine_processes()]
    initial_cpu_seconds = sum(sum(process.cpu_times()[:2]) for process in processes)
    harness.run_coroutine(asyncio.sleep(1))
    assert sum(sum(process.cpu_times()[:2]) for process in processes) - initial_cpu_seconds < 0.4


async def start_requests(pool, batch):
    """Start `batch`, and return the future of its completions once every request has its first token."""
    original = OutputProcessor.append_tokens
    with patch.object(OutputProcessor, "append_tokens", autospec=True, side_effect=original) as spy:
        completions = asyncio.gather(*map(pool.generate, batch))
        while len({call.args[0] for call in spy.call_args_list}) < len(batch):
            await asyncio.sleep(0.005)
    return completions


def test_repetition_stops_the_request_inside_the_engine(harness):
    # A repetition penalty far below 1 favors the tokens that have occurred, which makes any model repeat.
    sampling = EvalSamplingSpec(maxNewTokens=4096, repetitionPenalty=0.01, stop=[])
    request = build_fixed_length_request(4096, repetition_detection=RepetitionDetectionSpec(minTokens=32))
    (completion,) = harness.generate_batch([replace(request, sampling=sampling)])
    assert completion.stop_reason == "repetition"
    assert len(completion.tokens) <= 4096 / 10
    assert len(set(completion.tokens[-32:])) <= 32 / 4
    assert_engine_is_idle(harness)


def test_timeout_stops_the_request_inside_the_engine_and_keeps_its_tokens(harness):
    (completion,) = harness.generate_batch([build_fixed_length_request(CONTEXT_TOKENS - 9, timeout_seconds=1)])
    assert completion.stop_reason == "timeout"
    assert 1 < len(completion.tokens) == len(reference.get_reported_logprobs(completion)) < CONTEXT_TOKENS - 9
    assert_engine_is_idle(harness)


def test_cancellation_stops_the_request_inside_the_engine(harness):
    request = build_fixed_length_request(CONTEXT_TOKENS - 9)
    with pytest.raises(TimeoutError):
        harness.run_coroutine(asyncio.wait_for(harness.runtime.rollout.generate(request), 2))
    assert_engine_is_idle(harness)


def test_completion_ends_at_its_stop_token_stop_string_or_length(harness):
    stop_strings = list("abcdefgh")
    requests = 12 * build_requests(SamplingSpec(maxNewTokens=12, stop=stop_strings))
    completions = harness.generate_batch([replace(request, seed=seed) for seed, request in enumerate(requests)])
    decode = harness.prompt_loader.model.decode
    assert {completion.stop_reason for completion in completions} == {"eos", "stop_string", "length"}
    for completion in completions:
        *earlier_tokens, last_token = completion.tokens.tolist()
        assert not STOP_IDS.intersection(earlier_tokens)
        assert not set(decode(earlier_tokens, keep_special_tokens=False)) & set(stop_strings)
        stop_conditions = {
            "eos": last_token in STOP_IDS,
            "stop_string": set(decode([last_token])) & set(stop_strings),
            "length": len(earlier_tokens) == 11,
        }
        assert stop_conditions[completion.stop_reason]


def test_row_sampling_overrides_job_sampling_and_a_full_context_is_reported(harness):
    prompt = harness.prompt_loader.first_prompt
    episode_runner = EpisodeRunner(harness.prompt_loader, harness.runtime.rollout, None)
    with patch.object(harness.prompt_loader, "context_tokens", len(prompt.tokens) + 6):
        episodes = [harness.run_coroutine(episode_runner.run_episode(prompt, Split.TRAIN, seed)) for seed in range(4)]
    episode = next(episode for episode in episodes if episode.stop_reason == "context_length")
    (segment,) = episode.segments
    expected_sampling = SamplingSpec(repetitionPenalty=1.2, temperature=0.9)
    expected = replace(build_fixed_length_request(6), prompt=prompt.tokens, sampling=expected_sampling)
    assert harness.compute_max_mismatch([expected], [replace(segment, tokens=episode.completion_ids)]) < 1e-3


def test_samples_have_independent_random_streams(harness):
    request = replace(build_fixed_length_request(1), sampling=SamplingSpec(maxNewTokens=30))
    batch = [replace(request, seed=index, group=index) for index in range(8)]
    samples = [completion.tokens.tobytes() for completion in harness.generate_batch(batch)]
    assert len(set(samples)) == 8
    if "sglang" not in harness.mode:
        assert [completion.tokens.tobytes() for completion in harness.generate_batch(batch)] == samples


def test_rejected_request_ends_in_an_error_without_replacing_the_engine(harness):
    harness.skip_if_embedded()
    request = build_fixed_length_request(1, prompt=np.full(CONTEXT_TOKENS + 100, 9, np.int32))
    (completion,) = harness.generate_batch([request])
    assert (completion.stop_reason, harness.runtime.rollout.replacement_count) == ("error", 0)
    assert "length" in completion.error


def test_weight_update_during_a_request_gives_each_span_its_version(harness):
    harness.skip_if_embedded()
    pool = harness.runtime.rollout
    request = build_fixed_length_request(600)
    batch = build_requests(SamplingSpec(maxNewTokens=16))
    engines = [replica.engine for replica in pool.replicas]
    previous_model_directory = harness.export_model()
    trajectories = reference.build_trajectories(batch, harness.generate_batch(batch))
    harness.run_coroutine(harness.runtime.trainer.step(trajectories))
    harness.version += 1

    async def update_during_request():
        completions = await start_requests(pool, [request])
        await harness.runtime.weight_sync.update_weights(harness.version)
        return await completions

    (completion,) = harness.run_coroutine(update_during_request())
    assert (completion.stop_reason, len(completion.tokens)) == ("length", 600)
    assert [span.version for span in completion.spans] == [harness.version - 1, harness.version]
    tokens = np.append(request.prompt, completion.tokens)
    for span, model_directory in zip(completion.spans, (previous_model_directory, harness.export_model()), strict=True):
        span_request = replace(request, prompt=tokens[: span.start])
        span_completion = replace(completion, tokens=tokens[span.start : span.stop], spans=[span])
        assert harness.compute_max_mismatch([span_request], [span_completion], model_directory) < 1e-3
    assert engines == [replica.engine for replica in pool.replicas]


def test_logprobs_match_the_trainer_before_and_after_each_update(harness):
    spec = tiny_models.build_spec()
    previous_directory = None
    for _ in range(3):
        model_directory = harness.export_model()
        for settings in SAMPLING_SETTINGS:
            batch = build_requests(SamplingSpec(maxNewTokens=16, **settings))
            completions = harness.generate_batch(batch)
            assert harness.compute_max_mismatch(batch, completions, model_directory) < 1e-3
            local_trainer = Trainer(load_policy(model_directory, spec), spec)
            local_trainer.version = harness.version
            assert local_trainer.step(reference.build_trajectories(batch, completions)).logprob_mismatch_max < 1e-3
        assert previous_directory is None or harness.compute_max_mismatch(batch, completions, previous_directory) > 0.1
        previous_directory = model_directory
        assert harness.train_and_update_weights(batch, completions).logprob_mismatch_max < 1e-3


def test_killed_engine_is_replaced_with_the_current_weights_and_its_requests_continue(harness):
    harness.skip_if_embedded()
    pool = harness.runtime.rollout
    batch = [build_fixed_length_request(600, group=group) for group in range(2)]
    initial_processes = list_engine_processes()

    async def kill_during_requests():
        pending_completions = await start_requests(pool, batch)
        if harness.server:
            harness.server.kill()
            await asyncio.to_thread(harness.server.start)
        else:
            pool.replicas[0].engine.actor.kill()
        completions = await pending_completions
        while not all(pool.replica_health):
            await asyncio.sleep(0.2)
        return completions

    completions = harness.run_coroutine(kill_during_requests())
    assert (pool.replacement_count, len(completions[0].spans)) == (1, 2)
    assert harness.compute_max_mismatch(batch, completions) < 1e-3
    process_count = len(initial_processes)
    wait_until("the killed engine's processes to exit", lambda: len(list_engine_processes()) == process_count, 20)
    assert sum(not is_alive(process) for process in initial_processes) == process_count // len(pool.replicas)
    harness.train_and_update_weights(batch, completions)
    batch = build_requests(SamplingSpec(maxNewTokens=16))
    assert [replica.weight_version for replica in pool.replicas] == [harness.version] * len(pool.replicas)
    assert harness.compute_max_mismatch(batch, harness.generate_batch(batch)) < 1e-3


def test_engine_killed_during_a_broadcast_restarts_only_the_engines(harness):
    if harness.mode != "vllm":
        pytest.skip("this needs two engines: one that dies and one that is left partially updated")
    pool = harness.runtime.rollout
    batch = build_requests(SamplingSpec(maxNewTokens=16))
    killed_engine = pool.replicas[0].engine
    initial_replacement_count = pool.replacement_count
    sender = harness.runtime.trainer.ranks[0]
    original_call = sender.call
    broadcast_count = 0

    async def kill_during_second_broadcast(method, *args):
        nonlocal broadcast_count
        if method is WeightSyncTrainerWorker.list_buckets:
            (bucket,) = await original_call(method, *args)
            return [bucket[:5], bucket[5:]]
        if method is WeightSyncTrainerWorker.stage_bucket:
            broadcast_count += 1
            if broadcast_count == 2:
                await asyncio.sleep(0.5)  # both engines are now blocked in the broadcast
                killed_engine.actor.kill()
        return await original_call(method, *args)

    with patch.object(sender, "call", kill_during_second_broadcast):
        harness.train_and_update_weights(batch, harness.generate_batch(batch))
    assert pool.replacement_count == initial_replacement_count + 2
    assert broadcast_count == 4
    assert harness.compute_max_mismatch(batch, harness.generate_batch(batch)) < 1e-3


def test_endpoint_with_pipeline_parallelism_is_rejected(harness):
    if not harness.server:
        pytest.skip("only a server is started by the user")
    engine = harness.runtime.rollout.replicas[0].engine
    original_get = engine._get_when_available

    async def report_two_stages(path):
        response = await original_get(path)
        if "server_info" in path:
            settings = response["vllm_config"]["parallel_config"] if "vllm" in harness.mode else response
            (name,) = settings.keys() & {"pipeline_parallel_size", "pp_size"}
            settings[name] = 2
        return response

    with (
        patch.object(engine, "_get_when_available", report_two_stages),
        pytest.raises(UserError, match="only tensor parallelism"),
    ):
        harness.run_coroutine(engine.start())


def test_engine_reports_its_nccl_version(harness):
    if harness.mode in ("transformers", "sglang-server"):
        pytest.skip("this engine has no NCCL version to report")
    # The torch releases that vLLM and SGLang pin have the same NCCL.
    assert harness.runtime.rollout.replicas[0].info.nccl_version == find_nccl_version() is not None


def test_invalid_api_key_is_a_user_error(harness, project, monkeypatch):
    if not harness.server:
        pytest.skip("only a server has an API key")
    monkeypatch.setenv("ENGINE_KEY", "not-the-key")
    engine_name = harness.prompt_loader.spec.rollout.engine
    project.write_manifest(
        rollout={"engine": engine_name, "endpoints": [harness.server.url], "token": {"env": "ENGINE_KEY"}}
    )
    stderr = project.run_command("run", expected_exit_code=2).stderr
    assert "rollout.token" in stderr
    assert "not-the-key" not in stderr


@pytest.mark.parametrize(
    ("engine_args", "message"),
    [
        ({"logprobs_mode": "raw_logprobs"}, "set by grpojob"),
        ({"eager": 1}, "eager"),
        ({"data_parallel_size": 2}, "data_parallel_size is 2"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size is 2"),
    ],
)
def test_invalid_engine_arguments_are_user_errors(tiny_llama, engine_args, message):
    config = EngineConfig(dtype="float32", context_tokens=64, weight_backend="gloo", engine_args=engine_args)
    with pytest.raises(UserError, match=message):
        build_engine_args(tiny_llama, config)
