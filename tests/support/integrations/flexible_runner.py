"""mmengine's FlexibleRunner, with SingleDeviceStrategy or DDPStrategy."""

from mmengine.runner._flexible_runner import FlexibleRunner

from tests.support import devices
from tests.support.integrations import job as jobs
from tests.support.integrations import runner


def strategy():
    if jobs.world_size() == 1:
        return dict(type='SingleDeviceStrategy')
    # mmengine always passes `device_ids`, and CPU modules refuse it.
    on_cpu = dict(type='MMDistributedDataParallel', broadcast_buffers=False, device_ids=None)
    return dict(type='DDPStrategy', model_wrapper=on_cpu if devices.name() == 'cpu' else None)


def train(job):
    net = job.net()
    model = runner.Model(net).to(devices.device())
    wrapper, hooks = runner.wrapper_for(net.parameters()), runner.hooks_for(job)
    runner.run(job, model, wrapper, hooks, FlexibleRunner, strategy=strategy())
    return net.state_dict()
