# The pinball loss, for a median and intervals around it.
name: quantile
