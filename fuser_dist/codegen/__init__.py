"""From kernel IR to a running kernel: CUDA source, NVRTC, the cache and the launch."""

from fuser_dist.codegen.generated import GeneratedKernel, current_target

__all__ = ["GeneratedKernel", "current_target"]
