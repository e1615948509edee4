# The episodes of a stochastic program, which the model section names.
name: rollouts
