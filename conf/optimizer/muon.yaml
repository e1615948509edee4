# Orthogonalized momentum for hidden matrices, and AdamW for all else.
name: muon
