"""Cuts a planned joint graph into a forward and a backward graph."""
