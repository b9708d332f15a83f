"""Outputs that describe a run: its records, Prometheus metrics, status endpoint, console log and HTML report."""
