"""The identity of the GRPOJob resource, and the constants of the operator-to-pod protocol.

A running job keeps its worker image when the operator is upgraded, so the protocol's values must not change.
"""

GROUP = "grpojob.dev"
VERSION = "v1alpha1"
KIND = "GRPOJob"
PLURAL = "grpojobs"
API_VERSION = f"{GROUP}/{VERSION}"

RAY_PORT = 6379
METRICS_PORT = 9400
"""The head's HTTP port, which serves `/metrics`, `REPORT_PATH` and `PROGRESS_PATH`."""
REPORT_PATH = "/status"
"""Returns the head's `HeadReport`."""
PROGRESS_PATH = "/progressing"
"""The head's readiness probe. It fails after half of `Spec.progress_timeout_seconds` without progress."""
TERMINATION_LOG_PATH = "/dev/termination-log"
"""The file to which the head writes its final `HeadReport`."""

USER_ERROR_EXIT_CODE = 2
"""The exit code for invalid input. The operator does not retry it."""

MODEL_LOAD_TIMEOUT_SECONDS = 3600
"""The timeout for loading a model, including its download."""
MAX_FAILED_STEPS = 3
"""Consecutive steps without a reward or without a finite gradient, after which the driver fails the job."""
