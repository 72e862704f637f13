"""The gRPC APIs: kvrelay.v1.Inference and KServe v2."""
