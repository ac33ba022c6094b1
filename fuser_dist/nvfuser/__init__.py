"""nvFuser's Python API. A definition is replayed as torch calls, and captured like any function."""
