"""From a PyTorch module or function to the fusion IR."""
