# As torch's PolynomialLR, over the run.
name: polynomial
