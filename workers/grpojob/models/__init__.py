"""The language model that the trainer and the embedded engine share: loading, transforms and attention."""
