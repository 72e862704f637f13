"""Drafters that read the model's hidden states, and run on its cache and ranks."""
