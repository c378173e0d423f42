"""PopTorch's error type."""


class Error(RuntimeError):
    """A model, an input or an option that cannot be run as asked."""
