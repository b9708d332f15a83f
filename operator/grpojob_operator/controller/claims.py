"""Decide the size of a job's output claim. No I/O."""

from grpojob_api.spec.resources import parse_quantity
from grpojob_api.status import StorageRequest
from grpojob_operator.kube.job import Job, KubeObject

INSUFFICIENT_STORAGE = "InsufficientStorage"
EXPANSION_FAILED = "ClaimExpansionFailed"


def is_claim_bound(claim: KubeObject) -> bool:
    """Return whether `claim` is bound to a volume."""
    return bool(claim.get("status", {}).get("phase") == "Bound")


def get_expansion_size(job: Job, claim: KubeObject | None, request: StorageRequest | None) -> str | None:
    """Return the size to expand `claim` to, or None. A user's claim is never expanded, and an unbound one cannot be."""
    storage = job.spec.storage
    size = storage.size or (request.claim_size if request else None)
    if storage.claim_name or not size or not claim or not is_claim_bound(claim):
        return None
    current_size = claim["spec"]["resources"]["requests"]["storage"]
    return size if parse_quantity(size) > parse_quantity(current_size) else None


def find_fixed_size_error(job: Job, request: StorageRequest) -> str | None:
    """Return an error message if `spec.storage` does not let the operator satisfy `request`, else None."""
    storage = job.spec.storage
    size = request.claim_size
    if storage.claim_name:
        remedy = f"expand the claim {storage.claim_name} to {size}, then set spec.storage.size to {size} to restart"
    elif storage.size and parse_quantity(storage.size) < parse_quantity(size):
        remedy = f"set spec.storage.size to {size}"
    else:
        return None
    return f"{request.format_message()}; {remedy}"


def format_expansion_error(request: StorageRequest, api_error: str) -> str:
    """Return the error message for a `request` whose expansion the API server rejected with `api_error`."""
    return (
        f"{request.format_message()}; create the job again with spec.storage.size: {request.claim_size},"
        f" or set spec.storage.claimName to a claim of that size ({api_error})"
    )
