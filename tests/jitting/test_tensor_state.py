"""The rule on state, for torch's modules, tensors and generators."""

import numpy as np
import pytest
import torch

import kernelcache as kc

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimized")]

X = np.ones(2)


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rate, self.t = 2, 0
        self.register_buffer("count", torch.zeros(()))
        self.weight = torch.nn.Parameter(torch.ones(2))

    def forward(self, x):
        self.x = x
        return self.x * self.rate * kc.constant(self.weight) * (1 if self.training else 5)


class Counting(Scale):
    def forward(self, x):
        self.t += 1


class InABuffer(Scale):
    def forward(self, x):
        self.count.add_(1)


@pytest.mark.parametrize(("layer", "name"), [(Counting, "t"), (InABuffer, "count")])
def test_state_in_a_nested_module_is_refused(layer, name):
    with pytest.raises(kc.TraceError, match=rf"state is carried from call to call in `\S+\.{name}`"):
        kc.jit(torch.nn.Sequential(Scale(), layer()))(X)


def test_a_modules_settings_are_followed():
    model = torch.nn.Sequential(Scale(), Scale())
    jitted = kc.jit(lambda x: model(x) * (1 if torch.is_grad_enabled() else -1))
    assert [jitted(X)[0] for _ in range(3)] == [4] * 3
    assert jitted.compile(X)(X)[0] == 4
    model[1].rate = 3
    assert [jitted(X)[0] for _ in range(3)] == [6] * 3
    model.eval()
    assert [jitted(X)[0] for _ in range(3)] == [150] * 3
    with torch.no_grad():
        assert jitted(X)[0] == -150


def test_draws_are_refused_unless_the_function_has_just_seeded_them():
    generator = torch.Generator()
    for draw in (
        lambda: torch.rand(()),
        lambda: torch.empty(()).normal_(),
        lambda: torch.rand((), generator=generator),
    ):
        with pytest.raises(kc.TraceError, match="random draws"):
            kc.jit(lambda x, draw=draw: x * float(draw()))(X)

    def seeded(x):
        torch.manual_seed(0)
        return x * float(torch.rand(())) * float(torch.rand((), generator=generator.manual_seed(1)))

    assert kc.jit(seeded)(X).tolist() == seeded(X).tolist()
