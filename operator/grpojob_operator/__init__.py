"""The Kubernetes operator, which creates the pods of each GRPOJob and maintains its status."""
