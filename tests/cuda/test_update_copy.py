"""With several optimizers, mmoom keeps a copy of the weights and their state for a rollback."""

import pytest

from tests.support import card, faults, gans
from tests.support.runs import ALL_HOOKS, assert_same

pytestmark = card.needs_cuda


@pytest.mark.parametrize('hooks', [ALL_HOOKS, ALL_HOOKS[:1]], ids=['all', 'nan_skip_alone'])
def test_a_gan_trains_and_skips_where_the_copy_has_no_room_on_the_card(train, hooks):
    model = gans.gan('one_graph', width=card.side(512), depth=10)

    def state_with(*hooks):
        run = train(model, hooks, optim=gans.optim(), size=8, iters=5)
        assert not run.events('rollback') and not run.events('oom', 'skip')
        return {name: value.cpu() for name, value in gans.state_of(run).items()}

    expected, peak = card.with_peak(lambda: state_with(gans.Omit({3})))
    nan = faults.Inject('generator.1', {3}, faults.to_nan, backward=True)
    with card.of_size(1.15 * peak):
        failures = card.failed_allocations()
        assert_same(state_with(*hooks, nan), expected)
        assert card.failed_allocations() > failures
