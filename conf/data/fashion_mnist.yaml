# 70,000 photos of clothing, 28x28 pixels.
name: fashion_mnist
