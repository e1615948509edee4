"""What the user brought, ready to train: a Task for each kind of work. Only this package tells the kinds apart."""
