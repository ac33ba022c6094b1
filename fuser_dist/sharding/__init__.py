"""Shardings: what they are, how they propagate, and the communication that they imply."""
