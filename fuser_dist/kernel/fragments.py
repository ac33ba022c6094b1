"""Primitives on a fragment: a thread's eight floats of 16 rows by 16 columns."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fuser_dist.kernel.expressions import Expression, Location, buffer_of
from fuser_dist.kernel.primitive import Place, Primitive, require


class _OnFragment(Primitive):
    header = "fragments.cuh"
    fragment: Location

    def check(self, place: Place) -> None:
        buffer = buffer_of(self.fragment)
        require((buffer.space, buffer.dtype) == ("register", torch.float32), "it is eight floats")


@dataclass(frozen=True)
class LoadFragment(_OnFragment):
    function = "load_fragment"

    dtype: torch.dtype
    transposed: bool
    fragment: Location
    line: Location


@dataclass(frozen=True)
class StoreFragment(_OnFragment):
    function = "store_fragment"

    dtype: torch.dtype
    transposed: bool
    line: Location
    fragment: Location


@dataclass(frozen=True)
class PackFragment(_OnFragment):
    """Rounds it to the four words of a product's left operand."""

    function = "pack_fragment"

    dtype: torch.dtype
    pairs: Location
    fragment: Location


@dataclass(frozen=True)
class UnpackFragment(_OnFragment):
    function = "unpack_fragment"

    dtype: torch.dtype
    fragment: Location
    pairs: Location


@dataclass(frozen=True)
class AddFragment(Primitive):
    """Adds one that is packed to another, in their half type."""

    header = "fragments.cuh"
    function = "add_fragment"

    dtype: torch.dtype
    pairs: Location
    more: Location


@dataclass(frozen=True)
class SumFragmentRows(_OnFragment):
    """Half of a column's sum: lanes that differ in bit 2 hold the two halves."""

    function = "sum_fragment_rows"
    type = torch.float32

    fragment: Location
    has_upper_row: Expression
    has_lower_row: Expression


@dataclass(frozen=True)
class LoadMatrices(Primitive):
    """Four matrices of 8 x 8 halves, a word of each. Every lane points at one `line` of one."""

    header = "fragments.cuh"
    function = "load_matrices"

    transposed: bool
    pairs: Location
    line: Location


@dataclass(frozen=True)
class StoreMatrix(Primitive):
    """One such matrix, without stmatrix. Every lane points at its own `word` of what is stored."""

    header = "fragments.cuh"
    function = "store_matrix"

    transposed: bool
    word: Location
    pair: Expression
