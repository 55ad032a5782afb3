"""Finite steps that are far from normal: spikes, and runs that diverge."""
