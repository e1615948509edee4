"""Getting started: `mlrun init` and `mlrun doctor`."""
