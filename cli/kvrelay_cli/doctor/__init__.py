"""`kvrelay doctor`: checks this machine, and a cluster if one is running."""
