"""Runs compilations on torch's tensors, under autograd."""
