# Graphcore IPUs, through the Poplar SDK. Without one, engine.device=sim simulates them.
name: popxl
