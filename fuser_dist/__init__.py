"""A distributed multi-GPU fusion compiler for PyTorch."""

from fuser_dist.errors import DoesNotFit, FuserError, RanksDisagree, Unsupported
from fuser_dist.launch import init_mesh
from fuser_dist.runtime.compiled import compile

__all__ = ["DoesNotFit", "FuserError", "RanksDisagree", "Unsupported", "compile", "init_mesh"]
