"""What the host adds to a step, against a modelled GPU."""
