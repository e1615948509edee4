# 70,000 handwritten digits, 28x28 pixels.
name: mnist
