"""A vLLM platform plugin that implements in PyTorch the C++ CPU kernels that the published wheel lacks.

The scheduler, prefix cache, model code, penalties, logprobs and weight loading remain vLLM's own.
It replaces private functions, so it supports only the locked vLLM version, and only dense causal decoders.
"""

import inspect
import os


def register_platform():
    """Return the platform class's path. vLLM calls this through an entry point."""
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # binding needs the missing kernels
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # compiling the sampler takes longer than a test
    return "plain_cpu.device.PlainCpuPlatform"


def install_ops():
    """Replace each function of `vllm._cpu_ops` for which this package has a public function of the same name."""
    import torch
    from vllm import _cpu_ops

    from plain_cpu import attention, batching, sampling

    torch.ops._C.init_cpu_memory_env = lambda _nodes: None
    for module in (attention, batching, sampling):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__ and not name.startswith("_"):
                assert hasattr(_cpu_ops, name), f"vllm._cpu_ops has no function {name}"
                setattr(_cpu_ops, name, function)
