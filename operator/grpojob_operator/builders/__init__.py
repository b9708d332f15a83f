"""Functions that build a job's Kubernetes objects. They perform no I/O."""
