"""Generators of the files that are derived from the API package and the chart."""
