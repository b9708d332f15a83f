"""The embedded transformers engine, which samples from the trainer's own weights in the trainer's process."""
