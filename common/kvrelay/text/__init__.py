"""Tokens and grammars, which gateways and workers must read in the same way."""
