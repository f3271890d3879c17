import pytest
import torch
from torch import nn

from fastflow.classifier.readout import Features, Logits, Readout


@pytest.mark.parametrize("table", [None, {}])
def test_the_users_hooks_run_and_their_table_is_never_changed(table):
    net, sizes = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), []
    if table is None:
        net[0].register_forward_hook(lambda _, inputs, output: output * 0)
    else:
        net[0]._forward_hooks = table  # as programs do to drop every hook
    before = len(net[0]._forward_hooks)
    net[1].register_forward_hook(lambda *_: sizes.append(len(net[0]._forward_hooks)))
    features, _ = Readout(4, (Features("0", False, True),), (Logits(()),)).read(
        net, images := torch.randn(5, 3)
    )
    torch.testing.assert_close(features, net[0](images))
    assert sizes == [before]
