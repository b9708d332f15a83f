"""Conversion between messages and token ids: chat templates, completion parsing and image preprocessing."""
