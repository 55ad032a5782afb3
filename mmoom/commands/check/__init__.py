"""`mmoom check`: find bad samples before training."""
