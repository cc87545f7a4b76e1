"""Translating between vLLM and the runtime. Internal."""
