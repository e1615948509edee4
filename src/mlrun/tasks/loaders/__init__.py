"""DataLoaders and streams of the user's own, as the batches of a model that mlrun steps itself."""
