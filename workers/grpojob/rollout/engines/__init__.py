"""Inference engines. `registry` maps the names of `rollout.engine` to their capabilities and factories."""
