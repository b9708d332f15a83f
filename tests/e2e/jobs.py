"""Spec fragments and source files that the end-to-end jobs share."""

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# On a CPU, vLLM reserves a fraction of the host's memory, regardless of the model's size.
VLLM = {
    "engine": "vllm",
    "engineArgs": {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 29, "gpu_memory_utilization": 0.05},
}
SGLANG = {
    "engine": "sglang",
    "engineArgs": {
        "device": "cpu",
        "attention_backend": "torch_native",
        "sampling_backend": "pytorch",
        "grammar_backend": "none",
        "disable_overlap_schedule": True,
        "max_total_tokens": 32768,
        "skip_server_warmup": True,
    },
}
BACKOFF_SECONDS = 3
"""The test operator's `operator.backoffSeconds`."""
UNSCHEDULED_SPEC = {"pod": {"schedulerName": "nonexistent"}, "storage": {"claimName": "unused"}}
"""The operator creates this job's pods, and no scheduler binds them."""
BREVITY_REWARD_SOURCE = """
def brevity(response):
    return -len(response) / 200
"""
# An agent loop that runs in the driver. A trigger file in the head pod's home directory makes it leak memory or hang.
FAULT_INJECTION_SOURCE = """
import asyncio, pathlib, time

async def chat(generate, messages, call_tools):
    buffers = []
    while (pathlib.Path.home() / "allocate").exists():
        buffers.append(b"x" * 2**26)
    if (pathlib.Path.home() / "block").exists():
        time.sleep(1e6)
    await asyncio.sleep(0.3)
    await call_tools({"tool_calls": [{"id": "1", "function": {"name": "absent", "arguments": {}}}]})
    await generate(messages)
"""
