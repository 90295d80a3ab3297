"""Running a Graph on PyTorch."""
