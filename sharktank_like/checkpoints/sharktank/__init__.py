"""sharktank's datasets."""
