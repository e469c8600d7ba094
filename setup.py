"""Where the packages live; everything else is in pyproject.toml."""

from setuptools import find_packages, setup

# `kernels` stays a plain folder: Hugging Face owns that import name.
setup(
    packages=[*find_packages(include=["prefer_fast*"]), *find_packages("kernels")],
    package_dir={"prefer_fast": "prefer_fast", "prefer_kernels": "kernels/prefer_kernels"},
    package_data={"": ["py.typed", "*.txt", "*.json", "*.html"]},
)
