"""`compile` in a config, which has mmengine compile the model's train_step."""

import pytest
import torch

from tests.support import faults
from tests.support.runs import ALL_HOOKS, Call, assert_same

pytestmark = [
    pytest.mark.skipif(
        torch.__version__ < '2.6', reason="this torch can't compile mmengine's preprocessor"
    ),
    pytest.mark.only_on('cpu', 'cuda', reason="the compiler can't trace the simulated kernels"),
]


@pytest.fixture
def compiled(train):
    """Returns the run, and how many graphs were compiled for it."""

    def run(hooks, **settings):
        torch._dynamo.reset()
        graphs = []

        def backend(graph, _):
            graphs.append(graph)
            return graph.forward

        def set_option(runner):  # not earlier, since a config that holds a function can't be dumped
            runner.cfg.compile = dict(backend=backend)

        return train(
            'toy', [Call(before_run=set_option), *hooks], changes=dict(depth=2), **settings
        ), graphs

    return run


def test_a_healthy_run_is_the_same_and_is_not_compiled_again_and_again(compiled):
    stock, stock_graphs = compiled([], iters=12)
    guarded, graphs = compiled(ALL_HOOKS, iters=12)
    assert_same(guarded.weights, stock.weights)
    assert 0 < len(graphs) <= len(stock_graphs) + 1


def test_a_nan_batch_contributes_nothing(compiled):
    run, _ = compiled(ALL_HOOKS, dataset=dict(faults={2: 'nan'}))
    assert_same(run.weights, compiled([faults.Omit({1})])[0].weights)
    assert run.events('non_finite', 'skip')[0]['module'] == 'data_preprocessor'


def test_running_out_of_memory_is_rescued(compiled):
    settings, free = dict(batch=4, size=32), faults.Cap()
    stock, _ = compiled([free], **settings)
    run, _ = compiled([*ALL_HOOKS, faults.Cap(free.meter.peak * 0.85)], **settings)
    assert run.events('oom', 'recompute')
    assert_same(run.weights, stock.weights)
