# A straight line from the rate to 0, over the run.
name: linear
