"""OpenAI's Responses API, as another spelling of a chat."""
