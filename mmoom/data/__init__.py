"""Bad data: the checks that `mmoom check` and a run share, and what a run does about it."""
