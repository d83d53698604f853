"""An OpenAI-style HTTP front for a Loraplex server. It speaks gRPC to Triton."""
