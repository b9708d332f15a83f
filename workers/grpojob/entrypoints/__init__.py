"""The `grpojob` command line, and the main processes of the pods."""
