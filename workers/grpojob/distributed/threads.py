"""Sets OMP_NUM_THREADS for Ray actors, unless the user has set it."""

import os

_DEFAULT_THREADS_VARIABLE = "GRPOJOB_DEFAULT_OMP_NUM_THREADS"  # exists only if the user did not set OMP_NUM_THREADS


def get_usable_cpu_count() -> int:
    """Return the number of CPUs on which this process may run."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def set_default_threads(cpu_count: int | None = None) -> None:
    """Default OMP_NUM_THREADS to the node's CPU count for its actors. Ray would otherwise set it to 1."""
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = os.environ[_DEFAULT_THREADS_VARIABLE] = str(cpu_count or get_usable_cpu_count())


def divide_threads(process_count: int) -> int | None:
    """Set this actor's OMP_NUM_THREADS to its share of the node, and return it. Return None if the user set it."""
    if _DEFAULT_THREADS_VARIABLE not in os.environ:
        return None
    thread_count = max(int(os.environ[_DEFAULT_THREADS_VARIABLE]) // process_count, 1)
    os.environ["OMP_NUM_THREADS"] = str(thread_count)
    return thread_count


def unset_default_threads() -> None:
    """Unset this actor's OMP_NUM_THREADS unless the user set it, so that a GPU engine chooses its own count."""
    if _DEFAULT_THREADS_VARIABLE in os.environ:
        del os.environ["OMP_NUM_THREADS"]
