"""Where a call's time goes: to Python functions, to building graphs, and to source lines on the device."""
