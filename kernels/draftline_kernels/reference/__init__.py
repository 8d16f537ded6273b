"""The plain PyTorch statement of each operation, which the other backends are tested against."""
