"""Drafters, and the choice of how far they look ahead."""
