"""Run the command in the arguments against a new sandbox cluster."""

import os
import subprocess
import sys

from tests.e2e.sandbox.launcher import start_sandbox
from tests.e2e.sandbox.layout import TOOLS_DIRECTORY

with start_sandbox() as cluster:
    environment = cluster.environment | {"PATH": f"{TOOLS_DIRECTORY}/bin:{os.environ['PATH']}"}
    sys.exit(subprocess.call([*cluster.command_prefix, *sys.argv[1:]], env=environment))
