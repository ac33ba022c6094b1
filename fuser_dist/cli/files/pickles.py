"""Reads the files of `torch.save` without running their code.

torch's `weights_only` loader does the reading. It is given a harmless stand-in for each class or
function that the file names and that it does not allow.
"""

from __future__ import annotations

import pickle
import pickletools
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from fuser_dist.errors import FuserError

_NEWEST_PROTOCOL = 3
"""That torch's safe loader reads."""
_RESAVE = "Save its tensors alone, with torch.save's defaults or as safetensors"


class _Skipped:
    """Stands in for an object of a checkpoint's configuration, whose code must not run."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Dictionary:
    """Stands in for a subclass of dict, such as Lightning's hyper-parameters."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


class _List:
    """Stands in for a subclass of list, or a deque."""

    def __new__(cls, *arguments: Any) -> Any:
        return []


class _Dtype:
    """Stands in for NumPy's, whose own unpickling trusts the file with its memory layout."""

    def __init__(self, code: str, *flags: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, byte_order, *_ = state
        self.code = byte_order + self.code


class Array(_Skipped):
    """Stands in for a NumPy array, and keeps its values if they are numbers."""

    values: np.ndarray | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, shape, dtype, is_fortran, data = state
        if re.fullmatch(r"[<>|][biuf]\d+", dtype.code) and data:
            flat = np.frombuffer(bytearray(data), dtype.code)
            self.values = flat.reshape(shape, order="F" if is_fortran else "C")

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.values, dtype)


_NUMPY: dict[str, type] = {
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": Array,
    "numpy._core.multiarray._reconstruct": Array,
}
_FILLED_BY = {"SETITEM": _Dictionary, "SETITEMS": _Dictionary, "APPEND": _List, "APPENDS": _List}
"""torch runs these opcodes only on plain containers, so their targets' stand-ins must be such."""


def load_archive(path: Path) -> Any:
    """Of the zip format, which torch writes since 1.6."""
    with zipfile.ZipFile(path) as archive:
        records = {name.partition("/")[2]: name for name in archive.namelist()}
        if "constants.pkl" in records:
            raise FuserError(f"{path} is a TorchScript program, whose code is not run. {_RESAVE}")
        if "data.pkl" not in records:
            raise FuserError(f"{path} is a zip archive, not a torch or NumPy file: unpack it")
        with archive.open(records["data.pkl"]) as file:
            stand_ins = _stand_ins(path, file)
    # Given a path with this ending, torch takes the file for what its name says.
    if path.name.endswith(".safetensors"):
        with path.open("rb") as file:
            return _load(path, file, stand_ins)
    return _load(path, path, stand_ins)


def load_legacy(path: Path) -> Any:
    """Of the older format: pickles of a magic number, a version, the system and the content."""
    with path.open("rb") as file:
        arguments = [argument for _, argument, _ in pickletools.genops(file)]
        if torch.serialization.MAGIC_NUMBER not in arguments:
            raise FuserError(f"{path} was written by pickle, not by torch.save. {_RESAVE}")
        _version, _system, stand_ins = (_stand_ins(path, file) for _ in range(3))
        file.seek(0)
        return _load(path, file, stand_ins)


def _load(path: Path, source: Path | IO[bytes], stand_ins: dict[str, type]) -> Any:
    """torch prefers what it allows by default to a stand-in of the same name."""
    allowed: list[Any] = [(value, name) for name, value in (stand_ins | _NUMPY).items()]
    with torch.serialization.safe_globals(allowed), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return torch.load(source, "cpu", mmap=isinstance(source, Path), weights_only=True)
        except pickle.UnpicklingError as error:
            # The message is long, and advises to run the code. The one that it wraps does not.
            cause = re.split(r"\. Please|\n", str(error.__context__ or error))[0].rstrip(".")
            raise FuserError(
                f"{path} holds an object that cannot be read without running its code "
                f"({cause}). {_RESAVE}"
            ) from error


def _stand_ins(path: Path, file: IO[bytes]) -> dict[str, type]:
    """One for each name in the file's next pickle, which is parsed but not run.

    The pickle's stack is followed with, for each object, only the name of what made it.
    """
    operations = pickletools.genops(file)
    opcode, protocol, _ = next(operations)
    if opcode.name != "PROTO" or protocol is None or protocol > _NEWEST_PROTOCOL:
        raise FuserError(
            f"{path} was saved with pickle protocol {protocol or '0 or 1'}, which torch cannot "
            f"read without running its code. {_RESAVE}"
        )
    stand_ins: dict[str, type] = {}
    stack: list[str | None] = []
    marks: list[int] = []
    memo: dict[Any, str | None] = {}
    for opcode, argument, _ in operations:
        match opcode.name:
            case "MARK":
                marks.append(len(stack))
            case "GLOBAL":
                stack.append(name := _modern_name(str(argument)))
                stand_ins.setdefault(name, _Skipped)
            case "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "NEWOBJ" | "REDUCE" | "BUILD":
                stack.pop()
            case _:
                operands = opcode.stack_before
                if pickletools.markobject in operands:
                    start = marks.pop() - operands.index(pickletools.markobject)
                else:
                    start = len(stack) - len(operands)
                target = stack[start] if opcode.name in _FILLED_BY else None
                if target:
                    stand_ins[target] = _FILLED_BY[opcode.name]
                stack[start:] = [target] * len(opcode.stack_after)
    return stand_ins


def _modern_name(module_and_name: str) -> str:
    """Protocol 2 uses the names of Python 2."""
    module, name = module_and_name.split()
    renamed = torch._utils.IMPORT_MAPPING.get(module, module), name
    return ".".join(torch._utils.NAME_MAPPING.get((module, name), renamed))
