"""The result of inference, its checks and its summary."""
