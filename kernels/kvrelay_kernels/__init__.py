"""One op interface, with three implementations: a torch reference, C, and Triton."""
