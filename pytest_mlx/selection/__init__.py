"""Selecting tests by hardware: chip specs, requirements and their markers."""
