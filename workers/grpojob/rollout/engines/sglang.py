"""SGLang as a child process. It pins its own torch and transformers, so it may be in another virtual environment."""

import asyncio
import json
import secrets
import shutil
import sysconfig
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, override

from grpojob.distributed.nccl_version import find_nccl_version
from grpojob.errors import UserError
from grpojob.process_pool.watchdog import ManagedProcess
from grpojob.rollout.engines.base import (
    EngineCapabilities,
    EngineConfig,
    EngineDefinition,
    EngineError,
    EngineInfo,
    check_reserved_args,
)
from grpojob.rollout.engines.sglang_http import SglangHttpEngine, check_server_settings
from grpojob.utils.model_config import check_sglang_server_rope, read_config
from grpojob.utils.network import find_free_port

# The trainer gets the torch that this SGLang pins, since both ends of a weight update need the same NCCL.
INSTALL_COMMAND = (
    "pip install torch==2.15.0 && python3.13 -m venv ~/sglang && ~/sglang/bin/pip install sglang==1.0.1 "
    "&& PATH=$PATH:~/sglang/bin"
)
_LOOPBACK_ADDRESS = "127.0.0.1"
_RESERVED_CONTEXT_TOKENS = 8  # SGLang limits a request to a few tokens less than context_length
_EXIT_POLL_SECONDS = 0.5


class SglangEngine(SglangHttpEngine):
    """Runs `sglang serve` on a loopback port and calls it over HTTP."""

    def __init__(self, model_directory: Path, config: EngineConfig) -> None:
        port = find_free_port(_LOOPBACK_ADDRESS)
        api_key = secrets.token_hex(16)
        super().__init__(f"http://{_LOOPBACK_ADDRESS}:{port}", api_key)
        self._private_directory = TemporaryDirectory(prefix="grpojob-sglang-")
        key_path = Path(self._private_directory.name, "key.yaml")  # every user can read a command line
        key_path.write_text(json.dumps({"admin-api-key": api_key}))
        default_args = {
            "dtype": config.dtype,
            "context_length": config.context_tokens + _RESERVED_CONTEXT_TOKENS,
            "log_level": "warning",
            "incremental_streaming_output": True,
        }
        fixed_args = {
            "model_path": model_directory,
            "host": _LOOPBACK_ADDRESS,
            "port": port,
            "config": key_path,
            "tp_size": config.tensor_parallel,
        }
        user_args = {name.lstrip("-").replace("-", "_"): value for name, value in config.engine_args.items()}
        check_server_settings(user_args, "rollout.engineArgs")
        # random_seed is reserved because replicas with the same seed would produce identical samples.
        check_reserved_args(user_args, {*fixed_args, "tensor_parallel_size", "tp", "admin_api_key", "random_seed"})
        if not (executable := _find_executable()):
            raise UserError(f"rollout.engine: there is no sglang command on the PATH; run: {INSTALL_COMMAND}")
        self._command = [executable, "serve", *format_cli_flags(default_args | user_args | fixed_args)]

    @override
    async def start(self) -> EngineInfo:
        self._server = ManagedProcess(
            self._command,
            SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN="1",
            SGLANG_HOST_IP=_LOOPBACK_ADDRESS,
            # The default TCP rendezvous listens on every interface.
            SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=Path(self._private_directory.name, "rendezvous").as_uri(),
        )
        connect_task = asyncio.create_task(super().start())
        try:
            while not connect_task.done():
                if (exit_code := self._server.process.poll()) is not None:
                    raise EngineError(f"SGLang exited with code {exit_code} during start-up; see its log above")
                await asyncio.wait([connect_task], timeout=_EXIT_POLL_SECONDS)
        finally:
            connect_task.cancel()
        environment_prefix = Path(self._command[0]).resolve().parents[1]
        return replace(connect_task.result(), nccl_version=find_nccl_version(environment_prefix))


def format_cli_flags(arguments: dict[str, Any]) -> list[str]:
    """Return `arguments` as command-line flags: True is a bare flag, False is omitted, and a dict is JSON."""
    flags = []
    for name, value in arguments.items():
        if value is False:
            continue
        flags.append(f"--{name.replace('_', '-')}")
        if value is not True:
            items = value if isinstance(value, list) else [value]
            flags += [json.dumps(item) if isinstance(item, dict) else str(item) for item in items]
    return flags


def _find_executable() -> str | None:
    return shutil.which("sglang") or shutil.which("sglang", path=sysconfig.get_path("scripts"))


def _check_endpoint_model(model_directory: Path, context_tokens: int) -> None:
    check_sglang_server_rope(read_config(model_directory), context_tokens)


ENGINE = EngineDefinition(
    capabilities=EngineCapabilities(
        display_name="SGLang",
        memory_fraction_argument="mem_fraction_static",
        rendezvous="torch",
        trainer_environment={"NCCL_CUMEM_ENABLE": "0"},  # SGLang sets it, and both ends of a broadcast must agree
    ),
    is_installed=lambda: _find_executable() is not None,
    create_worker_engine=SglangEngine,
    create_endpoint_engine=SglangHttpEngine,
    check_endpoint_model=_check_endpoint_model,
)
