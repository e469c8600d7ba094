"""Prompts: template banks, per-class prompt files and the LLM that writes them."""
