"""The CUDA packages, which are an extra and so are imported only when a kernel is first run."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

import torch


def cuda_package(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        major = (torch.version.cuda or "13").split(".")[0]
        raise ImportError(
            f"running kernels on a GPU needs the CUDA extra ({error}). "
            f"Install it with: pip install 'fuser-dist[cuda{major}]'"
        ) from error
