"""Datasets: reading and validation of rows, sampling order, and tokenized prompts."""
