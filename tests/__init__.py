import os

from grpojob.env_override import disable_telemetry

# This must precede the import of TRL and `datasets`, which read the variables and also send telemetry.
disable_telemetry()
# Bind test clusters to loopback. Ray reads this on import, which vLLM triggers before any test starts a cluster.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
