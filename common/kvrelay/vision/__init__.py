"""Vision towers: the models that turn an image's patches into embeddings."""
