"""The optimizer step, from scored trajectories to new weights, and the workers that run it."""
