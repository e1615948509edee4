"""mlrun: one config, interchangeable engines, and runs that resume to the same bytes."""

__version__ = "0.1.0"
