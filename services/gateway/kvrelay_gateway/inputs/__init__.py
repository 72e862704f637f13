"""The request type that every API parses into, and its validation."""
