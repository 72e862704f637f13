"""The public APIs, text, routing and resume. No model code."""
