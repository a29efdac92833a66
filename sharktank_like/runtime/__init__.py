"""Running a model, compiled or eager."""
