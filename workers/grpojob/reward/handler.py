"""Builds a handler inside its child process, calls it, and converts its results to judgements."""

import copy
import inspect
import math
import multiprocessing
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from grpojob.errors import UserError
from grpojob.process_pool.limits import sanitize_extras
from grpojob.process_pool.user_code import format_user_exception, load_object
from grpojob.reward.argument_binding import GETTERS, SUPPLIED_PARAMETERS, VERL_ARGUMENTS
from grpojob.reward.builtin.registry import BUILTINS, URL_HANDLER
from grpojob.reward.signatures import has_only_variadic_parameters, inspect_handler, may_be_factory
from grpojob.reward.types import Arguments, CallingConvention
from grpojob.types import Judgement
from grpojob_api.enums import Outcome
from grpojob_api.spec.judgers import JudgerSpec

type Extras = list[dict[str, Any]]
_SIGNATURE_HINT = f"A handler takes its options and any of: {', '.join(GETTERS)}"


class LoadedHandler:
    """A judger's handler with its options. The constructor raises UserError if it cannot be built or called."""

    def __init__(self, judger: JudgerSpec) -> None:
        self._function, self._options = _build_handler(judger)
        self.signature = inspect_handler(self._function, self._options, judger.options)
        try:
            self._check_signature()
        except TypeError as error:
            raise UserError(f"judger {judger.name}: cannot call its handler: {error}. {_SIGNATURE_HINT}") from None
        if self.signature.convention.is_verl:
            _default_to_fork()

    def __call__(self, arguments: Arguments) -> Any:
        """Return a judgement per episode, or a coroutine that yields them. The handler's exceptions propagate."""
        convention = self.signature.convention
        extras: Extras = [{}]
        positional = []
        if convention is CallingConvention.TRL:
            extras = [{} for _ in arguments["completions"]]
            loggers = {"log_extra": partial(_log_extra, extras), "log_metric": partial(_log_metric, extras)}
            arguments = self._select_accepted(arguments | loggers)
        elif convention is CallingConvention.VERL_BATCH:
            extras = [{} for _ in arguments["solution_strs"]]
            arguments = self._select_accepted(arguments)
        elif convention is CallingConvention.VERL_POSITIONAL:
            positional = [arguments[name] for name in VERL_ARGUMENTS]
            arguments = {}
        if self._options:
            arguments = arguments | copy.deepcopy(self._options)  # a handler may mutate an option
        result = self._function(*positional, **arguments)
        if inspect.iscoroutine(result):
            return self._await_judgements(result, extras)
        return self._read_judgements(result, extras)

    def _check_signature(self) -> None:
        """Raise TypeError if a call would lack an argument or have an unexpected one."""
        signature = self.signature
        python_signature = inspect.signature(self._function)
        if signature.convention is CallingConvention.VERL_POSITIONAL:
            python_signature.bind(*VERL_ARGUMENTS, **self._options)
            return
        known_names = SUPPLIED_PARAMETERS | signature.aliases.keys()
        # The other parameters of a TRL function are columns, which are checked against the rows.
        supplied_names = [
            name
            for name in signature.parameters
            if name in known_names or signature.convention is CallingConvention.TRL
        ]
        python_signature.bind(**dict.fromkeys(supplied_names), **self._options)

    def _select_accepted(self, arguments: Arguments) -> Arguments:
        if self.signature.accepts_kwargs:
            return arguments
        return {name: value for name, value in arguments.items() if name in self.signature.parameters}

    async def _await_judgements(self, result: Any, extras: Extras) -> list[Judgement]:
        return self._read_judgements(await result, extras)

    def _read_judgements(self, result: Any, extras: Extras) -> list[Judgement]:
        results = list(result) if self.signature.is_batched else [result]
        if len(results) != len(extras):
            raise ValueError(f"the handler returned {len(results)} scores for {len(extras)} completions")
        if self.signature.convention.is_verl:  # verl takes the first item of a sequence as the score
            results = [item[0] if isinstance(item, tuple | list) and item else item for item in results]
        return list(map(_convert_result, results, extras))


def _build_handler(judger: JudgerSpec) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the callable and the options to pass at each call. A class or a factory consumes the options here."""
    handler = judger.handler
    owner = f"judger {judger.name}"
    import_path = handler.python or (BUILTINS[handler.builtin].import_path if handler.builtin else URL_HANDLER)
    function = load_object(import_path, owner)
    options = judger.options | ({"url": handler.url} if handler.url else {})
    if handler.token and not handler.python:
        # Imported here, because aiohttp would slow the restart of every other handler.
        from grpojob.utils.http import read_bearer_token

        options |= {"bearer": read_bearer_token(handler.token)}
    try:
        if inspect.isclass(function):
            function, options = function(**options), {}
        elif has_only_variadic_parameters(function):
            function, options = _resolve_variadic(function, options)
        elif may_be_factory(function, options):
            function, options = function(**options), {}
        if not callable(function):
            raise TypeError("it is neither a handler nor a function that returns one")
    except Exception as error:
        hint = f". {_SIGNATURE_HINT}" if handler.python and isinstance(error, TypeError) else ""
        raise UserError(f"{owner}: cannot build its handler: {format_user_exception(error)}{hint}") from None
    return function, options


def _resolve_variadic(function: Any, options: dict[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Treat a variadic function as a factory if it returns a callable, and otherwise as a verl handler."""
    if not inspect.iscoroutinefunction(function):
        # Without its arguments, a verl function can raise anything. A broken factory fails again at each call.
        with suppress(Exception):
            if callable(handler := function(**options)):
                return handler, {}
    return function, options


def _default_to_fork() -> None:
    """Restore Linux's start method of Python 3.13 and earlier, unless the handler's module has chosen one.

    verl's code scorer gives each child process 6 s, which a `forkserver` child can spend on importing verl.
    """
    if sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) is None:
        multiprocessing.set_start_method("fork")


def _convert_result(result: Any, extras: dict[str, Any]) -> Judgement:
    if isinstance(result, Mapping) and "score" in result:
        result, extras = result["score"], extras | {key: value for key, value in result.items() if key != "score"}
    if extras:
        extras = sanitize_extras(extras)
    if result is None:
        return Judgement(Outcome.SKIPPED, extras=extras)
    if not hasattr(result, "__float__") or not math.isfinite(result):
        message = f"the handler returned {result!r:.200}; expected a finite number, a dict with `score`, or None"
        return Judgement(Outcome.ERROR, error=message)
    return Judgement(Outcome.OK, float(result), extras=extras)


def _log_extra(extras: Extras, column: str, values: list[Any]) -> None:
    for episode_extras, value in zip(extras, values, strict=False):
        episode_extras[column] = value


def _log_metric(extras: Extras, name: str, value: float) -> None:
    _log_extra(extras, name, [value] * len(extras))
