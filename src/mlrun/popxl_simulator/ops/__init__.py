"""The ops. All that a module here defines under a public name is offered, as _install.py arranges."""
