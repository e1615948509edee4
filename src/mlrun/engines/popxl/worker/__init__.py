"""What runs under the Poplar SDK's interpreter: Python 3.8, NumPy 1.22, popxl, and of mlrun only `graph`."""
