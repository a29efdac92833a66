"""What takes an op's place at export, by backend."""
