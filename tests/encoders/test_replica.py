"""TorchEncoder runs a copy of the user's model on another device, and never moves the original."""

import threading
from functools import partial

import pytest
import torch
from torch import nn

from rashomon_rep.encoders import TorchEncoder
from rashomon_rep.encoders.providers.replica import replicate_module
from tests.encoders.samples import Net, to_tensor

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")
requires_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="requires MPS")
ACCELERATORS = [pytest.param("cuda", marks=requires_cuda), pytest.param("mps", marks=requires_mps)]


class UnregisteredStateNet(Net):
    """Holds tensors and self-references that ``Module.to`` or ``copy.deepcopy`` mishandles."""

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()
        self.device = torch.device("cpu")
        self.offset = torch.linspace(0, 1, 12)
        self.gains = [{"gain": 2 * torch.ones(12, requires_grad=True)}]
        self.rnn = nn.GRU(12, 12, batch_first=True)
        self.mixer = nn.utils.parametrizations.weight_norm(nn.Linear(12, 12))
        self.shift = partial(self.add_offset, factor=3)
        self.body.register_forward_hook(lambda _, __, result: setattr(self, "hidden", result))

    def add_offset(self, features, factor):
        return features + factor * self.offset

    def forward(self, images):
        self.body(images.to(self.device))
        features = self.mixer(self.shift(self.hidden) * self.gains[0]["gain"])
        return self.fc(self.rnn(features[:, None])[0][:, 0])


def test_replica_has_no_tensor_on_the_original_device():
    model = UnregisteredStateNet().eval()
    model.tied = model.fc
    replica = replicate_module(model, torch.device("meta"))
    assert replica(torch.zeros(2, 3, 16, 16)).is_meta
    assert replica.tied is replica.fc
    assert all(tensor.is_meta for tensor in replica.state_dict().values())
    assert all(tensor.is_cpu for tensor in (*model.state_dict().values(), model.offset))
    assert not hasattr(model, "hidden")


def test_replica_computes_the_same_logits_with_its_own_mode_and_hooks():
    model, batch = UnregisteredStateNet(), torch.rand(2, 3, 16, 16)
    replica = replicate_module(model, torch.device("cpu")).eval()
    replica.fc.register_forward_hook(lambda *_: None)
    logits = replica(batch)
    assert model.training
    assert not model.fc._forward_hooks
    torch.testing.assert_close(logits, model.eval()(batch))


@pytest.mark.parametrize("device", ACCELERATORS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_accelerator_matches_cpu(device, dtype, images):
    model = UnregisteredStateNet().to(dtype)
    actual = TorchEncoder(model, to_tensor, head="fc", device=device).transform(images)
    assert not hasattr(model, "hidden")
    expected = TorchEncoder(model, to_tensor, head="fc", device="cpu").transform(images)
    for name, values in expected.items():
        # cuDNN uses TF32 by default.
        torch.testing.assert_close(actual[name], values, atol=5e-3, rtol=0)


@pytest.mark.parametrize("device", ["auto", *ACCELERATORS])
def test_training_continues_after_transform_in_inference_mode(device, images):
    model, batch = Net(), torch.rand(2, 3, 16, 16)
    optimizer = torch.optim.Adam(model.parameters())
    model(batch).sum().backward()
    optimizer.step()

    def get_identities():
        return [
            (id(weight), weight.data_ptr(), weight.grad.data_ptr()) for weight in model.parameters()
        ]

    identities, bias = get_identities(), model.fc.bias.detach().clone()
    with torch.inference_mode():
        TorchEncoder(model, to_tensor, device=device).transform(images)
    assert get_identities() == identities
    model(batch).sum().backward()
    optimizer.step()
    assert not torch.equal(model.fc.bias, bias)


@requires_cuda
def test_cuda_model_runs_on_cpu_and_stays_on_cuda(images):
    model = Net().cuda()
    actual = TorchEncoder(model, to_tensor, device="cpu").transform(images)["logits"]
    expected = TorchEncoder(Net(), to_tensor, device="cpu").transform(images)["logits"]
    torch.testing.assert_close(actual, expected)
    assert all(parameter.is_cuda for parameter in model.parameters())
