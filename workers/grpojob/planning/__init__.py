"""Place a job's roles, and estimate their GPU memory, host memory and disk from the model's config alone."""
