"""The driver process: it starts a job's components and runs the training loop."""
