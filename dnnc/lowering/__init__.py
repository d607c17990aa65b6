"""A fused group and a config in, Triton source out."""
