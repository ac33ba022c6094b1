"""A distributed multi-GPU fusion compiler for PyTorch."""

import sys

from fuser_dist.errors import DoesNotFit, FuserError, GatherWarning, RanksDisagree, Unsupported
from fuser_dist.nvfuser import multidevice, pytorch_utils
from fuser_dist.nvfuser.definition import FusionDefinition, execute_with_dtensors
from fuser_dist.nvfuser.enums import CommunicatorBackend, DataType, MemoryType, ParallelType
from fuser_dist.nvfuser.tensor_view import Scalar, TensorView
from fuser_dist.runtime.compiled import compile, shard
from fuser_dist.runtime.launch import init_mesh

__all__ = [
    "CommunicatorBackend",
    "DataType",
    "DoesNotFit",
    "FuserError",
    "FusionDefinition",
    "GatherWarning",
    "MemoryType",
    "ParallelType",
    "RanksDisagree",
    "Scalar",
    "TensorView",
    "Unsupported",
    "compile",
    "execute_with_dtensors",
    "init_mesh",
    "multidevice",
    "pytorch_utils",
    "shard",
]

# nvFuser's users import from these as modules of the package.
sys.modules[f"{__name__}.multidevice"] = multidevice
sys.modules[f"{__name__}.pytorch_utils"] = pytorch_utils
