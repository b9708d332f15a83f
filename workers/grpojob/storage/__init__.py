"""The run directory: its layout, atomic and fenced writes, retention and the JSON Lines reader."""
