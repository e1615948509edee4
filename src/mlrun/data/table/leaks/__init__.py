"""Finding what would make a validation score too good: copied rows, ids, time order and copies of the target."""
