# A Poisson rate whose counts should come near a target.
name: poisson
