"""Python runs this as it starts, so that a toolbox's own train.py finds the tests' device."""

from tests.support import devices

devices.set_up()
