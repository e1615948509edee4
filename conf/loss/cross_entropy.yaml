# For one class out of several.
name: cross_entropy
