"""Who holds which KV blocks. Ids and counts only, with no tensors."""
