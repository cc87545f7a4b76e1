"""The machine of a run: real or simulated, its identity and its description."""
