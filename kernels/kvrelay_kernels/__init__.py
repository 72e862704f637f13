"""One op interface, with a torch reference and a C library behind it."""
