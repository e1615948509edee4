# As torch's ExponentialLR, which has no default for gamma.
name: exponential
gamma: 0.9
