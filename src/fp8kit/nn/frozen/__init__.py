"""Modules whose weights are stored in FP8."""
