# Squared error within delta, absolute error beyond.
name: huber
