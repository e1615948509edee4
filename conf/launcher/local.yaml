# This machine. A sweep runs launcher.workers trials at a time.
name: local
