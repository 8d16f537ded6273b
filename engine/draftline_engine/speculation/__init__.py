"""Drafters guess, a `Draft` collects their guesses, and a policy chooses the tree that the target checks."""
