"""`report.html`: a self-contained page with the findings, charts and sampled episodes of a run."""
