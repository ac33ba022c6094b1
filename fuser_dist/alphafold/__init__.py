"""The pair stack of AlphaFold 3 and its relatives. The compiler knows nothing of this package."""

from fuser_dist.alphafold.transition import Transition
from fuser_dist.alphafold.triangle import TriangleMultiplication

__all__ = ["Transition", "TriangleMultiplication"]
