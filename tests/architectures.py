"""Backends that imitate each architecture: on the GPU, or else on the CPU's model of one."""

import zlib
from dataclasses import replace

import pytest

from fuser_dist.codegen.targets import imitation
from fuser_dist.errors import FuserError
from fuser_dist.kernel.architectures import BY_NAME
from tests.ranks import KERNELS, ON_GPU

HOPPER = "sm_90"
OTHERS = [name for name in BY_NAME if name != HOPPER]


def backend_for(name, **changes):
    """With few multiprocessors, so that blocks take several turns and their rings wrap round."""
    try:
        target = imitation(replace(KERNELS.target, multiprocessors=2, **changes), BY_NAME[name])
    except FuserError as refusal:
        pytest.skip(str(refusal))
    return replace(KERNELS, target=target)


def cases(names):
    return [pytest.param(name, marks=[pytest.mark.gpu] if ON_GPU else []) for name in names]


def sample_for(metafunc, is_slow):
    """Hopper and, unless the test is slow, one other that its name picks. With --all, every one."""
    if metafunc.config.getoption("--all"):
        return cases(BY_NAME)
    other = OTHERS[zlib.crc32(metafunc.function.__name__.encode()) % len(OTHERS)]
    return cases([HOPPER] if is_slow else [HOPPER, other])
