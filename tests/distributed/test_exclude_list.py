from tests.support import excluding


def test_ranks_share_what_remains_and_must_have_the_same_list(on_ranks):
    on_ranks(2, excluding.on_each_rank)
