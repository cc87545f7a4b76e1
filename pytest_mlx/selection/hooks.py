"""The hooks that skip tests by hardware."""
