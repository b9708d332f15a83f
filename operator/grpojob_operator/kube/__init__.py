"""The Kubernetes API client, and read-only views of jobs and pods."""
