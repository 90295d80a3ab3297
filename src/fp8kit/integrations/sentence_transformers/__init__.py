"""sentence-transformers: its layers around a transformers model, and saving and loading it."""
