"""`python gym_server.py PORT` serves NeMo Gym's own stateful counter example. It runs in Gym's environment."""

import sys
from unittest.mock import Mock

import uvicorn
from nemo_gym.server_utils import ServerClient
from resources_servers.example_session_state_mgmt.app import (
    StatefulCounterResourcesServer,
    StatefulCounterResourcesServerConfig,
)

if __name__ == "__main__":
    config = StatefulCounterResourcesServerConfig(
        host="127.0.0.1", port=int(sys.argv[1]), entrypoint="", name="counter"
    )
    # The client is for calling Gym's other servers, which this one never does.
    server = StatefulCounterResourcesServer(config=config, server_client=Mock(spec=ServerClient))
    uvicorn.run(server.setup_webserver(), host=config.host, port=config.port, log_level="warning")
