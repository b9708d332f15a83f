"""Float32 CPU kernels on oneDNN. Only `platforms.cpu` imports this package."""
