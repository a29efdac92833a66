"""Running a model, compiled or eager, and checking the one against the other."""
