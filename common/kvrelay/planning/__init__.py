"""What steps cost, and how many workers a load needs. `kvrelay plan` and gateways share it."""
