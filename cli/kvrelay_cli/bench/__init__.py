"""`kvrelay bench`: a workload goes through a client under a load, and is then summarized."""
