"""Internal: from a config to a finished run."""
