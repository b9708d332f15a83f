"""Checkpoints and model exports.

The driver uses `manager`, `export_manager` and `metadata`, which do not import torch. Trainer ranks use `tensor_io`
and `export`.
"""
