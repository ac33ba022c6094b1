"""Rewrites of the fusion IR that come before sharding."""
