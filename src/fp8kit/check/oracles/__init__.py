"""Answers in float64, which share no code with what they check."""
