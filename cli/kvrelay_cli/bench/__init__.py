"""`kvrelay bench`: a load generator for any OpenAI-compatible or kvrelay gRPC server."""
