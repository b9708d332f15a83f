"""vLLM's CPU attention backend, extended with bidirectional attention within an image, as its GPU backends have."""

from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionMetadataBuilder


class ImageRangeMetadataBuilder(CPUAttentionMetadataBuilder):
    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        """Pass each request's image ranges in `scheduler_metadata`, which vLLM passes to the kernel unchanged."""
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        metadata.scheduler_metadata = common_attn_metadata.mm_req_doc_ranges or {}
        return metadata


class ImageRangeBackend(CPUAttentionBackend):
    @staticmethod
    def get_builder_cls():
        return ImageRangeMetadataBuilder
