"""Weight updates from the trainer to inference engines that hold their own copy of the weights."""
