"""Fused kernels for Prefer, in a package for each kind of device."""
