import pytest

from tests.support.validating import scored_on_ranks


@pytest.mark.parametrize(
    ('length', 'bad', 'options'),
    [
        (9, (2, 6), {}),
        (9, (0,), {}),  # the sampler pads with this one
        (9, (1, 3, 8), {}),  # a whole batch
        (9, (1,), dict(round_up=False)),
        (8, (1, 3), {}),
        (8, (1, 3), dict(per_batch=True)),
    ],
)
@pytest.mark.quick
def test_each_sound_sample_is_scored_once(on_ranks, length, bad, options):
    [seen], _ = on_ranks(2, scored_on_ranks, length=length, bad=bad, **options)
    sound = [index for index in range(length) if index not in bad]
    assert (sorted(seen) if options.get('per_batch') else seen) == sound


def test_results_whose_padding_cannot_be_cut_off_stop_every_rank(on_ranks):
    for said in on_ranks(2, scored_on_ranks, length=9, bad=(2,), per_batch=True):
        assert "doesn't keep one result for each sample" in said and 'image_0002.png' in said
