"""Converting a model's layers in place, and reporting what was converted."""
