# Mean absolute error.
name: mae
