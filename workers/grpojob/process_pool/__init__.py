"""Runs user code in child processes, because only a process can be killed reliably when its timeout expires."""
