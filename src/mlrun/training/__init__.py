"""Internal: every decision that training makes, and what it asks of an engine. It imports no engine."""
