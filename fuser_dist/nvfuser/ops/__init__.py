"""`fd.ops`: each op's checks, its result's type, and the torch calls that compute it.

Importing a module registers its ops.
"""

from fuser_dist.nvfuser.ops import (  # noqa: F401
    attention,
    elementwise,
    generators,
    indexing,
    products,
    quantization,
    reductions,
    shapes,
)
from fuser_dist.nvfuser.ops.table import OPS, Operators

__all__ = ["OPS", "Operators"]
