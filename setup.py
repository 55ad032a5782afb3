from setuptools import setup

# The metadata is in pyproject.toml. This file serves `python setup.py develop` and mim.
setup()
