# As torch's StepLR, which has no default for step_size.
name: step
step_size: 5
