# The short corridor, where the best policy is a random one.
name: corridor
