"""NaN and infinity: the policy, its checks and its messages."""
