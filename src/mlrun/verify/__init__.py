"""Internal: checks that gradients, engines and resume are right."""
