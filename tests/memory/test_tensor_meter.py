import pytest
import torch

from mmoom.memory.tensor_meter import TensorMeter


def test_live_storage_is_counted_once_and_views_of_older_tensors_not_at_all():
    older = torch.ones(1000)
    with TensorMeter() as meter:
        kept = older[:500].add(1)
        view = kept.view(2, -1).mul_(2)
        torch.zeros(2000).sum()
    assert meter.in_use() == 2000 == view.numel() * 4
    assert meter.peak == pytest.approx(10_000, rel=0.01)


def test_the_limit_refuses_what_would_pass_it_and_nothing_else():
    with TensorMeter(limit=10_000):
        for _ in range(5):
            torch.zeros(2000)
        kept = torch.zeros(2000)
        with pytest.raises(RuntimeError, match=r'allocate 3.9 KiB with 7.8 KiB of tensors in use'):
            kept[:1000].clone()


@pytest.mark.skipif(torch.__version__ < '2.2', reason='a storage has no lasting Python object')
def test_a_storage_counts_with_its_present_size():
    with TensorMeter(limit=10_000) as meter:
        gathered = torch.ones(2000)
        gathered.untyped_storage().resize_(0)
        other = torch.ones(2000)
        assert meter.in_use() == other.nbytes
        with pytest.raises(RuntimeError, match='out of memory'):
            gathered.untyped_storage().resize_(8000)
