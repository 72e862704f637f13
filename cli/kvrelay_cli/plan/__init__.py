"""`kvrelay plan`: how many workers of each role a load needs."""
