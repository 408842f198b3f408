"""`HLVAE` and `ICDKGP`, what they share, and their saved file."""
