"""Triton kernels for Prefer and their launchers. Needs only torch and triton."""
