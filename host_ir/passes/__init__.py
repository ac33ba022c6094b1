"""Rewrites of host programs, in the order in which they run."""

from host_ir.passes.memory import manage_memory
from host_ir.passes.streams import overlap

__all__ = ["manage_memory", "overlap"]
