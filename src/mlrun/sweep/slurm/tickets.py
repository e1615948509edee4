"""These now live in runs/tickets.py."""

from mlrun.runs.tickets import Queue, read_ticket

__all__ = ["Queue", "read_ticket"]
