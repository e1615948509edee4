"""What stands for the SDK's properties that have no setter."""


class ReadOnly:
    """A public attribute that a class of the simulator declares is set once. Those that a user adds are free."""

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_") and name in vars(self):
            ours = (cls for cls in type(self).__mro__ if cls.__module__.startswith("mlrun."))
            if any(name in vars(cls).get("__annotations__", ()) for cls in ours):
                raise AttributeError(f"{type(self).__name__}.{name} is read-only.")
        super().__setattr__(name, value)
