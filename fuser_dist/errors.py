"""The errors that the compiler raises."""


class FuserError(RuntimeError):
    """Something that the user can mend; the message says how."""


class Unsupported(FuserError):
    """The program does something that cannot be compiled."""


class DoesNotFit(FuserError):
    """No plan keeps the memory limit."""


class RanksDisagree(FuserError):
    """The ranks of a mesh were not all asked for the same thing."""


class GatherWarning(UserWarning):
    """A large tensor that should be tiled is whole on every rank."""


class InvalidGraph(AssertionError):
    """A pass built a graph that breaks the IR's rules: a fault in the compiler."""


def require(condition: bool, rule: str) -> None:
    """Raises `InvalidGraph` with the broken `rule` unless `condition` holds."""
    if not condition:
        raise InvalidGraph(rule)
