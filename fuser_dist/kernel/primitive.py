"""The IR's open end: typed calls of device functions, behind which all inline PTX sits."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, cast

from fuser_dist.kernel.expressions import Expression, lift
from fuser_dist.kernel.statements import Kernel, Loop, When

HEADERS = Path(__file__).with_name("headers")


class InvalidKernel(Exception):
    """A scheduler built a kernel that breaks a rule of the IR. It is never the user's fault."""


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise InvalidKernel(complaint)


@cache
def headers() -> dict[str, str]:
    """The text of each device header, by its name."""
    return {path.name: path.read_text() for path in sorted(HEADERS.glob("*.cuh"))}


@dataclass(frozen=True)
class Place:
    """Where in a kernel a primitive stands."""

    kernel: Kernel
    enclosing: tuple[Loop | When, ...]
    before: list[Primitive]
    """The primitives that come earlier in the text."""
    divergent: bool
    """Whether some of a block's threads may pass it by."""

    def latest(self, *kinds: type[Primitive]) -> Primitive | None:
        return next((each for each in reversed(self.before) if isinstance(each, kinds)), None)


@dataclass(frozen=True)
class Primitive(Expression):
    """A call of `function`, which `header` defines.

    A subclass is a frozen dataclass. Its fields that are annotated `int`, `bool`, `str` or
    `torch.dtype` are the template arguments. The others are the arguments: expressions, tuples of
    them, or numbers, which become literals. One that gives a value also defines `type`.
    """

    header: ClassVar[str]
    function: ClassVar[str]
    uniform: ClassVar[bool] = False
    """Whether all threads of a block get the same value, if they give the same arguments."""
    type = cast(Any, None)

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type not in _CONSTANT and isinstance(value, int | float):
                object.__setattr__(self, field.name, lift(value))

    @property
    def constants(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field.name) for field in fields(self) if field.type in _CONSTANT)

    def check(self, place: Place) -> None:
        """Raises `InvalidKernel`, through `require`, if the primitive is misused here."""


_CONSTANT = ("int", "bool", "str", "torch.dtype")
