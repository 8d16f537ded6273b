"""Structured output: which tokens a schema, a pattern, a grammar or a set of tools allows next."""
