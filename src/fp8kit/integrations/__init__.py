"""Putting fp8kit's layers into other people's models."""
