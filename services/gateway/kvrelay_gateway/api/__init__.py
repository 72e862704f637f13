"""The public APIs: one folder for each protocol, and what they share."""
