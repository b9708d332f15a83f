"""Decides from a handler's signature which calling convention it follows, and what each parameter receives."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator
from types import CodeType
from typing import Any

from grpojob.process_pool.user_code import is_async_callable
from grpojob.reward.argument_binding import (
    GETTERS,
    SUPPLIED_PARAMETERS,
    TRL_PARAMETERS,
    VERL_ARGUMENTS,
    VERL_BATCH_ARGUMENTS,
)
from grpojob.reward.types import CallingConvention, HandlerSignature

_VARIADIC = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
# verl's `default_compute_score` calls its scorers by position, so their two parameters have varying names.
_VERL_ALIASES = {
    "predict_str": "solution_str",
    "model_output": "solution_str",
    "model_response": "solution_str",
    "completion": "solution_str",
    "test_cases": "ground_truth",
    "gt_answer": "ground_truth",
}
_THINK_TAG = "think>"


def inspect_handler(
    function: Callable[..., Any], bound_names: Collection[str], options: dict[str, Any]
) -> HandlerSignature:
    """Return the calling convention and the parameters of `function`.

    `bound_names` lists the `options` that are passed at each call, because no class or factory has consumed them.
    """
    parameters = [
        parameter for parameter in inspect.signature(function).parameters.values() if parameter.name not in bound_names
    ]
    named_parameters = [parameter for parameter in parameters if parameter.kind not in _VARIADIC]
    names = {parameter.name for parameter in named_parameters}
    accepts_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    aliases = {}
    if not names.isdisjoint(TRL_PARAMETERS):
        convention = CallingConvention.TRL
    elif not names.isdisjoint(VERL_BATCH_ARGUMENTS):
        convention = CallingConvention.VERL_BATCH
    elif _is_called_by_position(parameters):
        convention = CallingConvention.VERL_POSITIONAL
        aliases = dict(
            zip(
                [parameter.name for parameter in named_parameters if parameter.kind in _POSITIONAL],
                VERL_ARGUMENTS,
                strict=False,
            )
        )
    elif _has_verl_names(names) or (accepts_kwargs and names.isdisjoint(GETTERS)):
        convention = CallingConvention.VERL
        aliases = {name: _VERL_ALIASES[name] for name in names & _VERL_ALIASES.keys()}
    else:
        convention = CallingConvention.PLAIN
    takes_only_answer = "response" in names and names.isdisjoint({"raw_response", "reasoning"})
    return HandlerSignature(
        parameters=tuple(parameter.name for parameter in named_parameters),
        required_parameters=frozenset(
            aliases.get(parameter.name, parameter.name)
            for parameter in named_parameters
            if parameter.default is parameter.empty
        ),
        accepts_kwargs=accepts_kwargs,
        convention=convention,
        is_async=is_async_callable(function),
        aliases=aliases,
        reads_think_tags=takes_only_answer and _mentions_think_tag([function, options]),
    )


def has_only_variadic_parameters(function: Callable[..., Any]) -> bool:
    """Return whether `function` takes `*args`, `**kwargs` or both, and nothing else."""
    kinds = {parameter.kind for parameter in inspect.signature(function).parameters.values()}
    return bool(kinds) and kinds.issubset(_VARIADIC)


def may_be_factory(function: Callable[..., Any], options: Collection[str]) -> bool:
    """Return whether `function` has no parameter that only a handler would have."""
    parameters = [
        parameter for parameter in inspect.signature(function).parameters.values() if parameter.name not in options
    ]
    required = {
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty and parameter.kind not in _VARIADIC
    }
    if required & _VERL_ALIASES.keys() or (required and _is_called_by_position(parameters)):
        return False
    return {parameter.name for parameter in parameters}.isdisjoint(SUPPLIED_PARAMETERS)


def _has_verl_names(names: set[str]) -> bool:
    if "solution_str" in names:
        return True
    return names.isdisjoint({"response", "label"}) and not names.isdisjoint([*VERL_ARGUMENTS, *_VERL_ALIASES])


def _is_called_by_position(parameters: list[inspect.Parameter]) -> bool:
    """Return whether the function needs what only verl's `prime` manager passes: `VERL_ARGUMENTS` by position."""
    if [parameter.kind for parameter in parameters] == [inspect.Parameter.VAR_POSITIONAL]:
        return True
    leading_parameters = [parameter for parameter in parameters if parameter.kind in _POSITIONAL][: len(VERL_ARGUMENTS)]
    if len(leading_parameters) < len(VERL_ARGUMENTS):
        return False
    pairs = list(zip(leading_parameters, VERL_ARGUMENTS, strict=True))
    if any(parameter.name in GETTERS and parameter.name != name for parameter, name in pairs):
        return False
    return any(
        parameter.kind is parameter.POSITIONAL_ONLY or (parameter.name != name and parameter.default is parameter.empty)
        for parameter, name in pairs
    )


def _mentions_think_tag(roots: list[Any]) -> bool:
    """Search the strings and patterns that are reachable from a handler's code and options."""
    pending = list(roots)
    visited = {}
    module = getattr(roots[0], "__module__", None)
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            if _THINK_TAG in value:
                return True
        elif id(value) not in visited:
            visited[id(value)] = value  # the reference keeps the id unique
            pending.extend(_iterate_references(value, module))
    return False


def _iterate_references(value: Any, module: str | None) -> Iterator[Any]:
    """Yield what `value` refers to, without docstrings. Classes outside `module` and other modules are not entered."""
    if isinstance(value, re.Pattern):
        yield value.pattern
    elif isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, list | tuple | frozenset):
        yield from value
    elif inspect.isfunction(value):
        yield from [value.__defaults__, value.__kwdefaults__, inspect.getclosurevars(value).nonlocals]
        for code in _iterate_code(value.__code__):
            yield from (constant for constant in code.co_consts if constant != value.__doc__)
            if value.__module__ == module:
                yield from (value.__globals__.get(name) for name in code.co_names)
    elif type(value).__module__ == module:
        yield getattr(value, "__dict__", None)
        yield from (member for name, member in vars(type(value)).items() if name != "__doc__")


def _iterate_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code(constant)
