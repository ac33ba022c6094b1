"""The pair stack of AlphaFold 3 and its relatives. The compiler knows nothing of this package."""

from fuser_dist.alphafold.attention import AttentionPairBias, TriangleAttention
from fuser_dist.alphafold.functional import triangle_multiplicative_update
from fuser_dist.alphafold.models import Report, parallelize
from fuser_dist.alphafold.outer_product import OuterProductMean
from fuser_dist.alphafold.pairformer import Architecture, PairformerBlock
from fuser_dist.alphafold.transition import Transition
from fuser_dist.alphafold.triangle import TriangleMultiplication

__all__ = [
    "Architecture",
    "AttentionPairBias",
    "OuterProductMean",
    "PairformerBlock",
    "Report",
    "Transition",
    "TriangleAttention",
    "TriangleMultiplication",
    "parallelize",
    "triangle_multiplicative_update",
]
