"""Which GPUs NVLink joins, according to NVML, the library that comes with the driver."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable

LIBRARY = "libnvidia-ml.so.1"
_SUCCESS = 0
_P2P_CAPS_INDEX_NVLINK = 2
_P2P_STATUS_OK = 0


def peers(gpu: str, others: Iterable[str]) -> list[str]:
    """Those of this host's `others` that NVLink joins to `gpu`, directly or through a switch.

    GPUs are named by UUID, since NVML sees all of them whatever CUDA_VISIBLE_DEVICES hides. Where
    it gives no answer there are none: NCCL finds NVLink through NVML too.
    """
    try:
        nvml = ctypes.CDLL(LIBRARY)
    except OSError:
        return []
    if nvml.nvmlInit_v2() != _SUCCESS:
        return []
    joined = [other for other in others if _are_joined(nvml, gpu, other)]
    nvml.nvmlShutdown()
    return joined


def _are_joined(nvml: ctypes.CDLL, *pair: str) -> bool:
    handles, status = (ctypes.c_void_p(), ctypes.c_void_p()), ctypes.c_int()
    for uuid, handle in zip(pair, handles, strict=True):
        if nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}".encode(), ctypes.byref(handle)) != _SUCCESS:
            return False
    result = nvml.nvmlDeviceGetP2PStatus(*handles, _P2P_CAPS_INDEX_NVLINK, ctypes.byref(status))
    return bool(result == _SUCCESS and status.value == _P2P_STATUS_OK)
