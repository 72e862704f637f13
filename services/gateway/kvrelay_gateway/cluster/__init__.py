"""The connections to the workers, their discovery, and the balancing of their roles."""
