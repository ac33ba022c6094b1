"""From kernel IR to a running kernel: CUDA source, NVRTC, the cache and the launch."""

from fuser_dist.codegen.generated import GeneratedKernel
from fuser_dist.codegen.targets import configured, current_target

__all__ = ["GeneratedKernel", "configured", "current_target"]
