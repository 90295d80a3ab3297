"""transformers' models: their experts, and their checkpoints."""
