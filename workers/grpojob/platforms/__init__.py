"""Device-specific budgets and kernels. Other packages use `registry.get_platform` and compare no device types."""
