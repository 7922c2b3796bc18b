"""Devices, the one training loop and its checkpoints, and the objectives that it trains."""
