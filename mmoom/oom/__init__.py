"""Running out of memory: the policy, its plans and its messages."""
