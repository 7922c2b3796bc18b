"""Encoders, and one file for each self-supervised method. `retilid.recipes` holds the table of them."""
