"""Retries calls to the Hugging Face hub, and distinguishes invalid input from an outage."""

import logging
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from grpojob.errors import JobError, UserError, get_first_line

log = logging.getLogger(__name__)
MAX_ATTEMPTS = 6
FIRST_BACKOFF_SECONDS = 2
MAX_DELAY_SECONDS = 300  # the length of the hub's rate limit window
_CONNECT_TIMEOUT_SECONDS = 10
_USER_ERROR_HINTS = {
    401: "check the name, and set HF_TOKEN if the repository is private or gated",
    403: "check that HF_TOKEN has access to the repository",
    404: "check the name and the revision",
}


def call_with_retries[T](download: Callable[[], T], subject: str) -> T:
    """Return `download()`, retrying with exponential backoff while the hub is unreachable, failing or rate limiting.

    Raise UserError for HTTP 401, 403 and 404 and in offline mode, and JobError after `MAX_ATTEMPTS` other failures.
    """
    from huggingface_hub import is_offline_mode
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    message = f"{subject} is not fully cached, and the Hugging Face hub did not supply it"
    attempt = 1
    while True:
        try:
            with _install_hooks() as hooks:
                return download()
        except (OSError, RuntimeError, httpx.HTTPError) as error:  # Xet transfers fail with RuntimeError
            cause = error.__cause__ or error
            # `datasets` discards the cause of its errors.
            response = getattr(cause, "response", None) or hooks.last_response
        if is_offline_mode():
            raise UserError(f"{message}: HF_HUB_OFFLINE is set")
        status = response.status_code if response else 0
        reason = f"HTTP {status} {response.reason_phrase}" if status >= 400 else get_first_line(cause)
        if status in _USER_ERROR_HINTS:
            raise UserError(f"{message}: {reason}; {_USER_ERROR_HINTS[status]}")
        if attempt == MAX_ATTEMPTS:
            raise JobError(f"{message} in {MAX_ATTEMPTS} attempts: {reason}")
        delay_seconds = _compute_delay_seconds(attempt, response)
        log.warning("%s: %s; retrying in %.0f s", subject, reason, delay_seconds)
        time.sleep(delay_seconds)
        attempt += 1


def _compute_delay_seconds(attempt: int, response: Any) -> float:
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]
    from urllib3.exceptions import InvalidHeader
    from urllib3.util import Retry

    headers = response.headers if response else {}
    try:
        requested_seconds = Retry().parse_retry_after(headers.get("Retry-After", "0"))
    except InvalidHeader:
        requested_seconds = 0
    if (rate_limit := parse_ratelimit_headers(headers)) and not rate_limit.remaining:
        requested_seconds = rate_limit.reset_in_seconds
    backoff_seconds: float = FIRST_BACKOFF_SECONDS * 2 ** (attempt - 1) * random.uniform(0.5, 1)
    return min(max(requested_seconds, backoff_seconds), MAX_DELAY_SECONDS)


class _ClientHooks:
    """Event hooks that bound every wait of huggingface_hub's HTTP client."""

    last_response: Any = None
    """None if the last request got no response."""

    def handle_request(self, request: Any) -> None:
        """Give a timeout to the API requests, which have none."""
        from huggingface_hub import constants

        self.last_response = None
        for phase, timeout_seconds in request.extensions["timeout"].items():
            default_seconds = _CONNECT_TIMEOUT_SECONDS if phase == "connect" else constants.HF_HUB_DOWNLOAD_TIMEOUT
            request.extensions["timeout"][phase] = timeout_seconds or default_seconds

    def handle_response(self, response: Any) -> None:
        """Raise for 429 and 5xx, since the library's own retries sleep for any Retry-After, however long."""
        from huggingface_hub.errors import HfHubHTTPError

        self.last_response = response
        if response.status_code == 429 or response.is_server_error:
            raise HfHubHTTPError(f"HTTP {response.status_code}", response=response)


@contextmanager
def _install_hooks() -> Iterator[_ClientHooks]:
    from huggingface_hub import set_client_factory
    from huggingface_hub.utils import _http

    # The factory has no public getter, and a notebook may have set one for its proxy or certificates.
    previous_factory, hooks = _http._GLOBAL_CLIENT_FACTORY, _ClientHooks()

    def create_client() -> Any:
        client = previous_factory()
        client.event_hooks["request"].append(hooks.handle_request)
        client.event_hooks["response"].append(hooks.handle_response)
        return client

    set_client_factory(create_client)
    try:
        yield hooks
    finally:
        set_client_factory(previous_factory)
