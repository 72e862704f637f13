"""The HTTP API: OpenAI's routes, vLLM's routes for tokens, and those for operators."""
