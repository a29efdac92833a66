"""A bundle's files, its manifest, and the options that the manifest records. No torch."""
