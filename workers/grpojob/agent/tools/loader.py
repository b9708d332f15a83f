"""Loading and invocation of the user's tools. This module runs inside the tool worker processes."""

import contextlib
import inspect
import sys
from collections.abc import Awaitable
from typing import Any, NamedTuple, get_type_hints, override

import docstring_parser
from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from grpojob.agent.tools.serialization import copy_state, format_result
from grpojob.errors import UserError
from grpojob.process_pool.limits import MAX_TOOL_RESULT_CHARACTERS, estimate_json_size, sanitize_tool_text
from grpojob.process_pool.types import CallFailure
from grpojob.process_pool.user_code import format_user_exception, is_async_callable, load_object
from grpojob.tokenization.tool_formats import ToolSchema
from grpojob_api.spec.agent import ToolSpec

_INJECTED_PARAMETERS = ("state", "row")


class ToolSignature(NamedTuple):
    """What the driver needs to know to offer and call a tool."""

    schema: ToolSchema
    is_async: bool
    injected_names: list[str]
    """Which of the parameters `state` and `row` the tool declares."""


class ToolCall(NamedTuple):
    """A call, as it is sent to a worker process."""

    name: str
    arguments: dict[str, Any]
    injected_arguments: dict[str, Any]
    """The values of the signature's `injected_names`."""


class ToolResult(NamedTuple):
    """The result of a successful call."""

    text: str
    state: dict[str, Any] | None = None
    """The episode's state after the call, if the tool takes it."""
    reward: float | None = None
    """The step reward of a verl tool."""


class LoadedTools:
    """The callable of a tool worker process. The constructor raises UserError if a tool cannot be loaded."""

    def __init__(self, tools: list[ToolSpec]) -> None:
        self._tools: dict[str, _FunctionTool | _VerlTool] = {}
        for tool_spec in tools:
            target = load_object(tool_spec.python, "rollout.agent.tools")
            try:
                is_verl_tool = hasattr(target, "get_openai_tool_schema")
                tool = _VerlTool(target, tool_spec) if is_verl_tool else _FunctionTool(target)
            except Exception as error:
                raise UserError(
                    f"rollout.agent.tools: {tool_spec.python} is not a valid tool: {format_user_exception(error)}"
                ) from None
            name = tool.signature.schema["function"]["name"]
            if name in self._tools:
                raise UserError(f"rollout.agent.tools: two tools are named {name}; rename or remove one")
            self._tools[name] = tool
        self.signature = {name: tool.signature for name, tool in self._tools.items()}
        """The signature of each tool by name, which `WorkerProcess.start` returns to the driver."""

    def __call__(self, call: ToolCall) -> Any:
        """Run `call`. Return a ToolResult or a CallFailure, or a coroutine of one if the tool is async."""
        result: Any = self._tools[call.name](call)
        return _sanitize_async_result(result) if inspect.iscoroutine(result) else _sanitize_result(result)


def _sanitize_result(result: ToolResult | CallFailure) -> ToolResult | CallFailure:
    return result if isinstance(result, CallFailure) else result._replace(text=sanitize_tool_text(result.text))


async def _sanitize_async_result(result: Awaitable[ToolResult | CallFailure]) -> ToolResult | CallFailure:
    return _sanitize_result(await result)


class _FunctionTool:
    """A tool whose schema is derived from a function's signature and docstring."""

    def __init__(self, function: Any) -> None:
        self._function = function
        parameters = inspect.signature(function).parameters
        hints = get_type_hints(function, include_extras=True)
        injected_names = [
            name
            for name in _INJECTED_PARAMETERS
            if name in parameters and parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
        ]
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        descriptions = {parameter.arg_name: parameter.description for parameter in docstring.params}
        self._parameter_names = [
            name
            for name, parameter in parameters.items()
            if name not in injected_names and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        ]
        # Fields are numbered and aliased, because a parameter may have a name that pydantic reserves.
        fields: dict[str, Any] = {
            f"p{index}": (hints.get(name, Any), _build_field(parameters[name], descriptions.get(name)))
            for index, name in enumerate(self._parameter_names)
        }
        self._arguments_model = create_model(
            "Arguments", __config__=ConfigDict(extra="forbid", coerce_numbers_to_str=True), **fields
        )
        schema = self._arguments_model.model_json_schema(schema_generator=_UntitledSchemaGenerator)
        schema = {key: value for key, value in schema.items() if key not in ("title", "additionalProperties")}
        function_schema = {
            "name": function.__name__,
            "description": (docstring.description or "").strip(),
            "parameters": schema,
        }
        self.signature = ToolSignature(
            schema={"type": "function", "function": function_schema},
            is_async=is_async_callable(function),
            injected_names=injected_names,
        )

    def __call__(self, call: ToolCall) -> Any:
        try:
            values = self._arguments_model.model_validate(call.arguments)
        except ValidationError as error:
            messages = (f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors())
            return CallFailure(f"wrong arguments: {'; '.join(messages)}")
        arguments = dict(zip(self._parameter_names, vars(values).values(), strict=True))
        result = self._function(**arguments, **call.injected_arguments)
        return self._await_result(result, call) if inspect.iscoroutine(result) else _build_result(result, call)

    async def _await_result(self, result: Any, call: ToolCall) -> ToolResult | CallFailure:
        return _build_result(await result, call)


class _VerlTool:
    """A subclass of verl's `BaseTool`. As in verl's agent loop, each call creates and releases an instance."""

    def __init__(self, tool_class: type, tool_spec: ToolSpec) -> None:
        schemas = sys.modules["verl.tools.schemas"]
        schema = tool_spec.tool_schema and schemas.OpenAIFunctionToolSchema.model_validate(tool_spec.tool_schema)
        with contextlib.redirect_stdout(None):  # the constructor prints the schema
            self._tool = tool_class(config=tool_spec.config, tool_schema=schema)
        self.signature = ToolSignature(
            schema=self._tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True),
            is_async=True,
            injected_names=["row"],
        )

    async def __call__(self, call: ToolCall) -> ToolResult:
        row = call.injected_arguments["row"]
        kwargs_by_tool = (row.get("extra_info") or {}).get("tools_kwargs") or row.get("tools_kwargs") or {}
        tool_kwargs = {key: value for key, value in (kwargs_by_tool.get(call.name) or {}).items() if value}
        instance_id, _ = await self._tool.create(create_kwargs=tool_kwargs.get("create_kwargs", {}))
        try:
            response, reward, _ = await self._tool.execute(
                instance_id, call.arguments, **tool_kwargs.get("execute_kwargs", {})
            )
        finally:
            await self._tool.release(instance_id, **tool_kwargs.get("release_kwargs", {}))
        return ToolResult(response.text or "", reward=None if reward is None else float(reward))


class _UntitledSchemaGenerator(GenerateJsonSchema):
    @override
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _build_field(parameter: inspect.Parameter, description: str | None) -> Any:
    default = ... if parameter.default is parameter.empty else parameter.default
    return Field(default, alias=parameter.name, description=description or "")  # some templates need a description


def _build_result(value: Any, call: ToolCall) -> ToolResult | CallFailure:
    limit = MAX_TOOL_RESULT_CHARACTERS
    if not isinstance(value, str) and estimate_json_size(value, limit) > limit:
        return CallFailure(f"the result exceeds the limit of {limit} characters")
    try:
        return ToolResult(format_result(value), copy_state(call.injected_arguments.get("state")))
    except TypeError as error:
        return CallFailure(str(error))
