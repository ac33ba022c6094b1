"""Runs generated CUDA source on the CPU: g++, one fiber per thread, AddressSanitizer.

A header in `models/` replaces the device header of the same name. `models/*.cpp` are built into the
runner, optimised, and `models/*.py` register with `encode` how to model an `Encoded` argument.
"""

import importlib
import pkgutil

from tests.simulator import models
from tests.simulator.launch import SimulatedKernel, SimulationError, encode, simulate

__all__ = ["SimulatedKernel", "SimulationError", "encode", "simulate"]

for _model in pkgutil.iter_modules(models.__path__):
    importlib.import_module(f"{models.__name__}.{_model.name}")
