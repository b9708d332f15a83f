"""GRPO training: the code that runs in a job's pods or on one machine."""

from grpojob.env_override import apply_environment_overrides

apply_environment_overrides()
