"""The HTTP front: OpenAI's API, and the routes for operators."""
