"""Finding, splitting, reading and preparing scans, and simulating them."""
