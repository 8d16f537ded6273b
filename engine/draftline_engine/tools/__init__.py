"""Tool calls: how each family of models is told of tools, and how it writes its calls."""
