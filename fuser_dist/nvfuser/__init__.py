"""nvFuser's Python API. A definition is replayed as torch calls, and captured like any function."""

from torch.torch_version import TorchVersion

from fuser_dist.errors import Unsupported


def version() -> TorchVersion:
    """That of the nvFuser whose API this is. It compares with strings as versions do."""
    return TorchVersion("0.2.36")


class PythonProfiler:
    """Refused on use and not on import, so that the rest of a file that names it still runs."""

    def __init__(self, *_: object, **__: object) -> None:
        raise Unsupported("nvFuser's profiler is not covered: use fd.explain, or torch's profiler")
