"""A distributed multi-GPU fusion compiler for PyTorch."""

import sys

from fuser_dist.errors import DoesNotFit, FuserError, GatherWarning, RanksDisagree, Unsupported
from fuser_dist.nvfuser import PythonProfiler, multidevice, pytorch_utils, version
from fuser_dist.nvfuser.cache import LRUCache, LruFusionCache
from fuser_dist.nvfuser.definition import FusionDefinition, execute_with_dtensors
from fuser_dist.nvfuser.domain import IterDomain
from fuser_dist.nvfuser.enums import CommunicatorBackend, DataType, MemoryType, ParallelType
from fuser_dist.nvfuser.executor import FusionExecutorCache
from fuser_dist.nvfuser.fusion import Fusion, FusionGuard
from fuser_dist.nvfuser.inputs import define_scalar, define_tensor
from fuser_dist.nvfuser.ops import Operators as _Operators
from fuser_dist.nvfuser.printer import format_fusion as translate_fusion
from fuser_dist.nvfuser.strides import compute_tensor_descriptor
from fuser_dist.nvfuser.tensor_view import Scalar, TensorView, Val
from fuser_dist.runtime.compiled import compile, shard
from fuser_dist.runtime.launch import init_mesh

__all__ = [
    "CommunicatorBackend",
    "DataType",
    "DoesNotFit",
    "FuserError",
    "Fusion",
    "FusionDefinition",
    "FusionExecutorCache",
    "FusionGuard",
    "GatherWarning",
    "IterDomain",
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
    "define_scalar",
    "define_tensor",
    "execute_with_dtensors",
    "init_mesh",
    "multidevice",
    "ops",
    "pytorch_utils",
    "shard",
    "translate_fusion",
    "version",
]

ops = _Operators()

# nvFuser's users import from these as modules of the package.
sys.modules[f"{__name__}.multidevice"] = multidevice
sys.modules[f"{__name__}.pytorch_utils"] = pytorch_utils
