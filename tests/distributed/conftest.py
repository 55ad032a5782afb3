from tests.support.ranks import clusters, on_ranks  # noqa: F401
