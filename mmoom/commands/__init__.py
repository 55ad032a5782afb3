"""The commands `mmoom fit` and `mmoom report`."""
