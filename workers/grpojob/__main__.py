"""The entry point of `python -m grpojob`."""

from grpojob.entrypoints.cli import app

app(prog_name="grpojob")
