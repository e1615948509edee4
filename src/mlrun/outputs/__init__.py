"""The files that commands write for the user."""
