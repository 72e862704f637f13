"""The KV cache: its groups, blocks and keys, its transfers, and the tiers below the pool."""
