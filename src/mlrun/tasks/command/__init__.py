"""Any program, run as it is: mlrun fills in its arguments, and reads its metrics from what it prints and logs."""
