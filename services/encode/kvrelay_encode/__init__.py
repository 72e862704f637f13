"""The encode service: turns images and video into embeddings, and lends them."""
