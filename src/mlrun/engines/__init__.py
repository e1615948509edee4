"""Engines run a Program. Each is imported only when it is asked for, and none imports another."""
