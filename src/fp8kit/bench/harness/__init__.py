"""Timing calls, and summing up what was found."""
