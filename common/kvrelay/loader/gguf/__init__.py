"""Reads llama.cpp's GGUF files. Only `blocks` and `weights` need torch, which the gateway lacks."""
