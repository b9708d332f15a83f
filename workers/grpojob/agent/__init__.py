"""Episodes: the single-turn and agent loops, their token history and their tools."""
