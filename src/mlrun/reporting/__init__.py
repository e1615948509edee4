"""Finding and comparing runs. Nothing here executes anything from a folder."""
