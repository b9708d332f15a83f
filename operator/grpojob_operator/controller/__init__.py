"""The control loop: `reconciler` observes the cluster and applies the plan that `planner` computes."""
