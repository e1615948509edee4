"""Finite differences, and the Report of a check. Each kind of task supplies what they are applied to."""
