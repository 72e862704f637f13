"""Anthropic's Messages API, as another spelling of a chat."""
