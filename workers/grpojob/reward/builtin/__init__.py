"""The handlers that ship with grpojob. They are ordinary handlers, with camelCase options as in a manifest."""
