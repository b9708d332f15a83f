"""The `grpojob-operator` command."""

import argparse
from importlib.util import find_spec

from grpojob_api.validation import format_missing_extra_error
from grpojob_operator.controller.backoff import DEFAULT_BACKOFF_SECONDS


def main() -> None:
    """Parse the command line, and run the operator until it is stopped."""
    parser = argparse.ArgumentParser(prog="grpojob-operator", description="Run GRPOJobs in a Kubernetes cluster.")
    parser.add_argument("--worker-image", required=True, help="the image of jobs that do not set spec.image")
    parser.add_argument("--namespace", help="watch only this namespace")
    parser.add_argument("--health-port", type=int, help="serve /healthz on this port, on all interfaces")
    parser.add_argument("--metrics-port", type=int, help="serve /metrics on this port, on all interfaces")
    parser.add_argument(
        "--backoff-seconds",
        type=int,
        default=DEFAULT_BACKOFF_SECONDS,
        help="the restart delay after a job's second consecutive failure; it doubles with each further failure",
    )
    arguments = parser.parse_args()
    if missing_packages := [name for name in ("kopf", "kubernetes") if not find_spec(name)]:
        parser.error(format_missing_extra_error(missing_packages[0], "operator"))
    from grpojob_operator.handlers import run_operator  # It imports the packages that were just checked.

    run_operator(**vars(arguments))
