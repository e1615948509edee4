# Binary cross-entropy on logits.
name: bce
