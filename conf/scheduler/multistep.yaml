# As torch's MultiStepLR, which has no default for milestones.
name: multistep
milestones: [5, 8]
