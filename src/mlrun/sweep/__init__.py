"""Internal: many runs from one config, in local workers or as jobs. The sweep's folder is its only state."""
