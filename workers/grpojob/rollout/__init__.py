"""Generation backends: the pool of inference engines and the engine embedded in the trainer."""
