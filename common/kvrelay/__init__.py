"""The mechanisms that the gateway and both worker roles share."""
