"""Advantages and losses, as pure functions. docs/algorithms.md gives their formulas."""
