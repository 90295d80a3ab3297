"""Adapters on frozen layers."""
