"""What stands for the SDK's properties that have no setter."""


class ReadOnly:
    """A public attribute is set once, when the object is made."""

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_") and name in vars(self):
            raise AttributeError(f"{type(self).__name__}.{name} is read-only.")
        super().__setattr__(name, value)
