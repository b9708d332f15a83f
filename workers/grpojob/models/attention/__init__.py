"""Attention over prefix trees, with one backend on SDPA and one on FlashAttention."""
