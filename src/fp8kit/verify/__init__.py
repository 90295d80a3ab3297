"""What a quantised model has lost."""
