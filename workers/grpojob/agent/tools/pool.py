"""The worker processes that run a job's tools."""

from typing import Any, cast

from grpojob.agent.tools.loader import LoadedTools, ToolCall, ToolSignature
from grpojob.process_pool.dispatcher import Dispatcher
from grpojob.process_pool.types import Call, CallFailure
from grpojob.process_pool.worker import WorkerProcess
from grpojob.tokenization.tool_formats import ToolSchema
from grpojob.types import Episode
from grpojob_api.spec.agent import AgentSpec


class ToolPool:
    """Runs synchronous tools in `toolProcesses` processes, one call each at a time, and async tools in one more."""

    def __init__(self, agent: AgentSpec) -> None:
        self.signatures: dict[str, ToolSignature] = {}
        """The signature of each tool by name, set by `start`."""
        self.inflight_count = 0
        """The number of queued or running calls, maintained by `ToolExecutor`. It includes NeMo Gym calls."""
        self._agent = agent
        self._workers = [
            WorkerProcess("rollout.agent.tools", LoadedTools, agent.tools, memory_bytes=agent.tool_memory_mib << 20)
            for _ in range(agent.tool_processes + 1)
        ]
        self._async_worker = self._workers[-1]
        self._sync_dispatcher = Dispatcher([worker.call_sequentially for worker in self._workers[:-1]])

    async def start(self) -> list[ToolSchema]:
        """Load the tools and return their schemas, including those of done tools that the user did not define.

        Only one process starts now. The others start on demand, with the same snapshot of the user's code.
        """
        if self._agent.tools:
            first_worker, *other_workers = self._workers
            self.signatures = await first_worker.start()
            for worker in other_workers:
                worker.snapshot = first_worker.snapshot
        schemas = [signature.schema for signature in self.signatures.values()]
        if not self._agent.gym:  # a NeMo Gym row declares its own done tools
            schemas += [_build_done_tool(name) for name in self._agent.done_tools if name not in self.signatures]
        return schemas

    async def call_tool(
        self, name: str, arguments: dict[str, Any], episode: Episode, row: dict[str, Any], timeout_seconds: float
    ) -> str | CallFailure:
        """Run the tool `name` and return its text. A successful call updates `episode.state` in place."""
        signature = self.signatures[name]
        injectable = {"state": episode.state, "row": row}
        injected_arguments = {key: injectable[key] for key in signature.injected_names}
        call = Call(ToolCall(name, arguments, injected_arguments), timeout_seconds)
        if signature.is_async:
            (result,) = await self._async_worker.call_concurrently([call])
        else:
            result = await self._sync_dispatcher(call)
        if isinstance(result, CallFailure):
            return result
        if result.state is not None:
            episode.state.clear()
            episode.state.update(result.state)
        if result.reward is not None:
            episode.state.setdefault("tool_rewards", []).append(result.reward)
        return cast(str, result.text)

    def close(self) -> None:
        """Stop all worker processes."""
        self._sync_dispatcher.close()
        for worker in self._workers:
            worker.close()


def _build_done_tool(name: str) -> ToolSchema:
    properties = {"answer": {"type": "string", "description": "The final answer."}}
    parameters = {"type": "object", "properties": properties, "required": ["answer"]}
    function = {"name": name, "description": "Give the final answer, which ends the task.", "parameters": parameters}
    return {"type": "function", "function": function}
