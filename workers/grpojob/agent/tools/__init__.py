"""Tool execution: per-episode dispatch, worker processes and NeMo Gym sessions."""
