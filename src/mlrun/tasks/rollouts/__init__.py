"""A stochastic program, trained on the calls that its rollouts record."""
