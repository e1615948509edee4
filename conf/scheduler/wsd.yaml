# Warm-up, a constant rate, and a decay over the last fifth of the run.
name: wsd
