"""The ops in plain torch: the oracle for other backends, and the fallback without a compiler."""
