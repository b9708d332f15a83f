"""The GRPOJob API: the spec, the status, and the protocol between the operator and a job's pods."""
