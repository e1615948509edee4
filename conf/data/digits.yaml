# 1,797 handwritten digits of 8x8 pixels, bundled with mlrun.
name: digits
