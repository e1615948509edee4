# The optimizer's rate throughout.
name: constant
