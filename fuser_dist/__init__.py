"""A distributed multi-GPU fusion compiler for PyTorch."""

import sys

from fuser_dist.errors import DoesNotFit, FuserError, GatherWarning, RanksDisagree, Unsupported
from fuser_dist.nvfuser import PythonProfiler, multidevice, pytorch_utils, version
from fuser_dist.nvfuser.cache import LRUCache, LruFusionCache
from fuser_dist.nvfuser.definition import FusionDefinition, execute_with_dtensors
from fuser_dist.nvfuser.enums import CommunicatorBackend, DataType, MemoryType, ParallelType
from fuser_dist.nvfuser.executor import FusionExecutorCache
from fuser_dist.nvfuser.strides import compute_tensor_descriptor
from fuser_dist.nvfuser.tensor_view import Scalar, TensorView, Val
from fuser_dist.runtime.compiled import compile, shard
from fuser_dist.runtime.launch import init_mesh

__all__ = [
    "CommunicatorBackend",
    "DataType",
    "DoesNotFit",
    "FuserError",
    "FusionDefinition",
    "FusionExecutorCache",
    "GatherWarning",
    "LRUCache",
    "LruFusionCache",
    "MemoryType",
    "ParallelType",
    "PythonProfiler",
    "RanksDisagree",
    "Scalar",
    "TensorView",
    "Unsupported",
    "Val",
    "compile",
    "compute_tensor_descriptor",
    "execute_with_dtensors",
    "init_mesh",
    "multidevice",
    "pytorch_utils",
    "shard",
    "version",
]

# nvFuser's users import from these as modules of the package.
sys.modules[f"{__name__}.multidevice"] = multidevice
sys.modules[f"{__name__}.pytorch_utils"] = pytorch_utils
