# cross_entropy for classes, bce for columns of yes or no, mse for quantities.
name: auto
