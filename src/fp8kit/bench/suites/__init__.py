"""One module for each `fp8kit bench` command, and the models that they time."""
