"""The `grpojob doctor` command, which checks this machine's devices, fast paths and engine on a tiny random model."""
