"""The start-up checks accept a correct fast path, and disable a faulty one without harming the run.

The GPU-only kernels are replaced here, to inject faults. `test_cuda.py` runs the same checks on the real ones.
"""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grpojob.models.comparison import compare_forward_backward
from grpojob.models.fast_paths import FastPath, MismatchError
from grpojob.models.loader import load_policy
from grpojob.models.parallelize import compile_function
from grpojob.models.policy import Policy
from grpojob.observability.server import JobMonitor
from grpojob.platforms.cpu import CpuPlatform
from grpojob.rollout.engines.hf.cuda_graph import GraphedDecoder, verify_cuda_graphs
from grpojob.trainer.fast_path_checks import verify_trainer_fast_paths
from tests.utils import tiny_models
from tests.utils.fast_paths import attend_varlen_on_cpu

DTYPES = ["float32", "bfloat16"]
# It runs `GraphedDecoder` without capturing a graph, and compiled code at any size once that path is enabled.
GRAPHED_PLATFORM = CpuPlatform(supports_graph_capture=True, min_compiled_activations=0)


def scale_gradient(tensor, factor):
    """Return the same values, with a gradient that is wrong by `factor`."""
    return tensor.detach() + factor * (tensor - tensor.detach())


def raise_kernel_error(*_, **__):
    raise RuntimeError("no kernel image is available\nsecond line")


def attend_with_wrong_key_gradient(query, key, value, bounds, scale, window):
    return attend_varlen_on_cpu(query, scale_gradient(key, 0.5), value, bounds, scale, window)


def attend_without_window(query, key, value, bounds, scale, window):
    return attend_varlen_on_cpu(query, key, value, bounds, scale, 0)


def attend_with_nan(*arguments):
    return attend_varlen_on_cpu(*arguments).index_fill(0, torch.tensor([200]), torch.nan)


def compile_with_wrong_gradient(function):
    def forward(block, hidden_states, *args, **kwargs):
        return scale_gradient(function(block, hidden_states, *args, **kwargs), 1.3)

    return forward if function.__name__ == "forward" else function


def compile_with_wrong_logprobs(function):
    def compute_logprobs(logits, *arguments):
        return function(logits * 1.5, *arguments)

    return function if function.__name__ == "forward" else compute_logprobs


def fail_in_backend(graph, example_inputs):
    raise RuntimeError("no C compiler")


@pytest.fixture
def use_attention_kernel(monkeypatch):
    monkeypatch.setattr(CpuPlatform, "supports_flash_attention", lambda *_: True)
    return partial(monkeypatch.setattr, "grpojob.models.attention.flash.attend_varlen")


@pytest.fixture
def use_compiler(monkeypatch):
    monkeypatch.setattr(CpuPlatform, "supports_compilation", lambda _: True)
    compile_function.cache_clear()
    yield lambda compiler: monkeypatch.setattr("torch.compile", lambda function, dynamic: compiler(function))
    compile_function.cache_clear()


def test_no_fast_path_is_enabled_before_its_check_or_on_a_cpu():
    policy = Policy(tiny_models.build_model(), "bfloat16")
    assert not verify_trainer_fast_paths(policy, tiny_models.build_spec()) + verify_cuda_graphs(policy)
    assert not policy.fast_paths


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("trainer", [{}, {"lora": {"rank": 4}}])
def test_correct_paths_are_enabled_and_the_checks_leave_no_state(
    use_attention_kernel, use_compiler, tiny_llama, dtype, trainer
):
    use_attention_kernel(attend_varlen_on_cpu)
    use_compiler(lambda function: function)
    spec = tiny_models.build_spec(model={"dtype": dtype}, trainer=trainer, algorithm={"entropyCoef": 0.1})
    policy = load_policy(tiny_llama, spec, platform=GRAPHED_PLATFORM)
    random_state = torch.get_rng_state()
    checks = verify_trainer_fast_paths(policy, spec) + verify_cuda_graphs(policy)
    assert [check.failure for check in checks] == [None] * 3
    assert policy.fast_paths == set(FastPath) - {FastPath.PREFIX_TREE}
    assert all(parameter.grad is None for parameter in policy.model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("kernel", "expected_failure"),
    [
        (raise_kernel_error, "RuntimeError: no kernel image is available"),
        (attend_with_wrong_key_gradient, "the key gradient of layer 0 has a relative error of 0.5"),
        (attend_without_window, "the output of layer 0 has a relative error"),
        (attend_with_nan, "the output of layer 0 has a relative error of nan"),
    ],
)
def test_faulty_attention_kernel_is_disabled(use_attention_kernel, dtype, kernel, expected_failure):
    use_attention_kernel(kernel)
    policy = Policy(tiny_models.build_model("gemma3_text"), dtype)
    (check,) = verify_trainer_fast_paths(policy, tiny_models.build_spec())
    assert check.failure.startswith(expected_failure) and "\n" not in check.failure
    assert not policy.fast_paths


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("compiler", "expected_failure"),
    [(compile_with_wrong_gradient, "gradient of block 0"), (compile_with_wrong_logprobs, "output of the log-softmax")],
)
def test_wrong_compiled_code_is_disabled(use_compiler, dtype, compiler, expected_failure):
    use_compiler(compiler)
    policy = Policy(tiny_models.build_model(), dtype)
    (check,) = verify_trainer_fast_paths(policy, tiny_models.build_spec())
    assert expected_failure in check.failure
    assert not policy.fast_paths


def test_compile_error_is_reported_with_its_cause(use_compiler):
    use_compiler(partial(torch.compile, backend=fail_in_backend))
    (check,) = verify_trainer_fast_paths(Policy(tiny_models.build_model()), tiny_models.build_spec())
    assert "no C compiler" in check.failure


@pytest.mark.parametrize("dtype", DTYPES)
def test_graph_that_replays_stale_inputs_is_disabled(monkeypatch, dtype):
    decode_step = GraphedDecoder.decode_step
    monkeypatch.setattr(GraphedDecoder, "decode_step", lambda self, tokens: decode_step(self, torch.zeros_like(tokens)))
    policy = Policy(tiny_models.build_model(), dtype, platform=GRAPHED_PLATFORM)
    (check,) = verify_cuda_graphs(policy)
    assert check.failure.startswith("decoding step 0 has a relative error")
    assert not policy.fast_paths


def test_run_with_faulty_fast_paths_reports_each_once_and_trains_the_same_weights(
    project, grpojob, request, monkeypatch
):
    grpojob("run", "--output", project.directory / "reference")
    request.getfixturevalue("use_attention_kernel")(attend_with_wrong_key_gradient)
    request.getfixturevalue("use_compiler")(compile_with_wrong_gradient)
    monkeypatch.setattr("grpojob.models.loader.get_platform", lambda: GRAPHED_PLATFORM)
    monkeypatch.setattr(GraphedDecoder, "decode_step", raise_kernel_error)
    monitors = []
    monkeypatch.setattr(
        "grpojob.entrypoints.commands.JobMonitor", lambda job: monitors.append(JobMonitor(job)) or monitors[0]
    )

    stdout = grpojob("run").stdout

    for path in FastPath:
        is_enabled = path is FastPath.PREFIX_TREE
        labels = {"grpojob": "tiny", "path": path}
        assert monitors[0].metrics.registry.get_sample_value("grpojob_fast_path_enabled", labels) == is_enabled
        for log in (stdout, (project.output_directory / "run.log").read_text()):
            assert log.count(f"the fast path {path} is disabled") == (not is_enabled)
    actual, expected = (project.directory / name / "model/model.safetensors" for name in ("out", "reference"))
    assert actual.read_bytes() == expected.read_bytes()


# The comparison draws its own noise with seeds 0 and 1, which would correlate with the input.
@given(st.integers(2, 2**32), st.sampled_from([0.1, 1.0, 4.0]))
def test_tolerance_accepts_rounding_and_rejects_a_wrong_scale_at_any_sharpness(seed, sharpness):
    def compute_attention(states, scale=sharpness):
        return (states @ states.roll(1, 0).roll(1, 1).T * scale).softmax(-1) @ states

    def attend_in_float32(states):
        return compute_attention(states.float()).bfloat16()

    states = torch.randn(320, 16, generator=torch.Generator().manual_seed(seed)).bfloat16()  # about a probe's size
    inputs = {"states": states.requires_grad_()}
    assert compare_forward_backward("attention", attend_in_float32, compute_attention, inputs, torch.bfloat16) > 0
    with pytest.raises(MismatchError):
        compare_forward_backward(
            "attention", partial(compute_attention, scale=sharpness / 2), compute_attention, inputs, torch.bfloat16
        )
