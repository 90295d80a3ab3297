"""Weights under FSDP2 and tensor parallel."""
