"""A distributed multi-GPU fusion runtime for PyTorch."""
