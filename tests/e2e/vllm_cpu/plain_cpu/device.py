"""vLLM's CPU platform, configured to need no compiled kernel."""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class PlainCpuPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        """Report an unknown architecture, for which vLLM selects the model runner that needs no Triton."""
        return CpuArchEnum.OTHER

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        backend = super().get_attn_backend_cls(*args, **kwargs)
        return "plain_cpu.backend.ImageRangeBackend" if backend.endswith(".CPUAttentionBackend") else backend

    @classmethod
    def import_kernels(cls):
        """Import nothing, since the wheel has no CPU kernels."""

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.compilation_config.custom_ops = ["none"]
        executor = vllm_config.parallel_config.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        # Keep the GPU's executor. On a CPU, vLLM would start another process only to set thread affinity.
        vllm_config.parallel_config.distributed_executor_backend = executor
