# What every config lies over. `mlrun config` prints the keys that are left at their defaults too.
runs_dir: runs
engine: auto
model: mlp
data: digits
optimizer: adam
scheduler: cosine
loss: auto
launcher: local
