"""Guesses at a stream's next tokens, which a step checks all at once."""
