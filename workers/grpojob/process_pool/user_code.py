"""Loads a user's function or class, and formats and classifies the exceptions that it raises."""

import importlib
import inspect
import socket
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from grpojob.errors import UserError
from grpojob.process_pool.snapshot import SnapshotPathEntry, finder
from grpojob.utils.redaction import redact_secrets

MAX_ERROR_CHARACTERS = 500
# Redaction covers more text than is kept, so that truncation cannot leave the prefix of a credential.
_MAX_REDACTED_CHARACTERS = 20 * MAX_ERROR_CHARACTERS
_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])
_UNAVAILABLE_STATUSES = (0, 408, 429, 502, 503, 504)  # 0 is a `ServiceError` without a response
_MAX_CAUSE_CHAIN_LENGTH = 16


def load_object(name: str, owner: str) -> Any:
    """Import and return `file.py:attribute` or `package.module:attribute`.

    Raise UserError on failure. Its message starts with `owner`, the judger or manifest field that gave `name`.
    """
    source, _, attribute = name.rpartition(":")
    try:
        return getattr(_import_source(source), attribute)
    except (Exception, SystemExit) as error:
        raise UserError(f"{owner}: cannot load {name}: {format_user_exception(error)}") from None


def _import_source(source: str) -> ModuleType:
    """Import a file or module once per process, so that tools in one file share its globals."""
    if source.startswith("grpojob."):  # a built-in handler, whose imports the user's files must not shadow
        return importlib.import_module(source)
    sys.path.insert(0, SnapshotPathEntry(Path.cwd()))  # the manifest's directory
    module_name = source
    if source.endswith(".py"):
        path = Path(source).absolute()
        sys.path.insert(0, str(path.parent))  # for sibling modules, as when the file runs as a script
        module_name = finder.add_file(path)
    with finder.record_imports(module_name):
        return importlib.import_module(module_name)


def is_async_callable(function: Any) -> bool:
    """Return whether `function` is a coroutine function, or an object whose `__call__` is one."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def format_user_exception(error: BaseException) -> str:
    """Return the type and redacted message of `error`, with the location of its innermost frame in user code.

    Frames in grpojob, the standard library, installed packages and `exec` strings are omitted.
    """
    library_prefixes = (_PACKAGE_DIRECTORY, sys.prefix, sys.base_prefix, "<")
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if not frame.filename.startswith(library_prefixes)]
    location = f" ({Path(user_frames[-1].filename).name}, line {user_frames[-1].lineno})" if user_frames else ""
    message = redact_secrets(str(error)[:_MAX_REDACTED_CHARACTERS])[:MAX_ERROR_CHARACTERS]
    return f"{type(error).__name__}: {message}{location}".encode(errors="replace").decode()


def is_service_outage(error: BaseException) -> bool:
    """Return whether `error` or one of its causes is a failed connection, or an HTTP status for an overloaded server.

    An exception from code that was passed to `exec` or `eval` never counts, since the model may have written it.
    """
    if any(frame.f_code.co_filename == "<string>" for frame, _ in traceback.walk_tb(error.__traceback__)):
        return False
    for _ in range(_MAX_CAUSE_CHAIN_LENGTH):
        if _is_connection_failure(error) or _get_http_status(error) in _UNAVAILABLE_STATUSES:
            return True
        if not (cause := error.__cause__ or error.__context__):
            break
        error = cause
    return False


def _is_connection_failure(error: BaseException) -> bool:
    # A broken pipe usually means that a program which the handler runs has exited.
    return isinstance(error, ConnectionError | socket.gaierror) and not isinstance(error, BrokenPipeError)


def _get_http_status(error: BaseException) -> object:
    """Read the attribute that aiohttp and urllib use, or that of requests, httpx and the OpenAI client."""
    return getattr(error, "status", getattr(getattr(error, "response", None), "status_code", None))
