"""Quantized KV: fp8, and TurboQuant (Zandieh and others, arXiv 2504.19874)."""
