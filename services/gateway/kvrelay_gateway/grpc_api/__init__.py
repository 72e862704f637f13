"""The gRPC front: kvrelay.v1.Inference, and KServe v2."""
