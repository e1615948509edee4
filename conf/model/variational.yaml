# A Normal fitted to the posterior of a mean.
name: variational
