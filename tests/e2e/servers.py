"""vLLM and SGLang servers, started with the options that docs/rollouts.md gives."""

import json
import sys
from pathlib import Path
from urllib.error import URLError
from urllib.request import Request, urlopen

from grpojob.process_pool.watchdog import ManagedProcess
from grpojob.rollout.engines.sglang import format_cli_flags
from tests.e2e import jobs
from tests.utils.processes import find_free_ports, wait_until

API_KEY = "a-test-key"
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


def fetch_json(url):
    with urlopen(Request(url, headers={"Authorization": f"Bearer {API_KEY}"})) as response:
        return json.load(response)


class InferenceServer:
    """A server process on a loopback port. It can be killed and started again on the same port."""

    def __init__(self, engine_name, model_directory):
        (port,) = find_free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        arguments = {"host": "127.0.0.1", "port": port, "dtype": "float32"}
        if engine_name == "vllm":
            command = [str(Path(sys.executable).with_name("vllm")), "serve", str(model_directory)]
            arguments |= {
                "enable_scale_out": True,
                "logprobs_mode": "processed_logprobs",
                "weight_transfer_config": {"backend": "gloo"},
                "worker_extension_cls": "grpojob.rollout.engines.vllm_gloo.Register",
                "api_key": API_KEY,
            } | jobs.VLLM["engineArgs"]
            self._environment = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_HOST_IP": "127.0.0.1"}
        else:
            command = ["sglang", "serve"]
            arguments |= {"model_path": model_directory, "admin_api_key": API_KEY} | jobs.SGLANG["engineArgs"]
            self._environment = {"SGLANG_HOST_IP": "127.0.0.1"}
        self._command = command + format_cli_flags(arguments)
        self.start()

    def start(self):
        self._server = ManagedProcess(self._command, **ENVIRONMENT | self._environment)
        wait_until(self.url, self._is_ready, timeout_seconds=240)

    def kill(self):
        self._server.kill()

    def _is_ready(self):
        assert self._server.process.poll() is None, "the server has exited"
        try:
            return bool(fetch_json(f"{self.url}/v1/models"))
        except URLError:
            return False
