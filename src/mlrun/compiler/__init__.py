"""Internal: turns a Program's steps into native code. docs/compiler.md follows one through these files."""
