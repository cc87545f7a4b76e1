"""Every private call into pytest and pytest-benchmark. One that breaks costs only its feature."""
