"""Process groups, Ray actors and the typed RPC interface between the driver and its workers."""
