"""The error that stands for the SDK's C++ exceptions."""


class PopartError(Exception):
    """Like popart_exception, it is neither a ValueError nor a RuntimeError, so handlers for those do not catch it."""
