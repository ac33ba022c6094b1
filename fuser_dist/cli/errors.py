"""The error that ends a command with one line and no traceback."""


class CommandError(Exception):
    """The user asked for something that cannot be done. Every rank raises it, and one prints it."""
