"""Images and video, up to their pixels and their place in a prompt. Nothing here imports torch."""
