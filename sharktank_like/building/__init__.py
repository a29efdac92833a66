"""`build`: the steps in order, and what can be skipped."""
