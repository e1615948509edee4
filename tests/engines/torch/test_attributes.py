"""A module that is built again and restored goes on as the one that was never stopped."""

import collections
import dataclasses
import enum
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mlrun.engines.torch.attributes import Attributes
from mlrun.engines.torch.packing import pack, unpack

Pair = collections.namedtuple("Pair", "first second")


class Phase(enum.Enum):
    WARM = 1
    COLD = 2


@dataclasses.dataclass(slots=True)
class Meter:
    total: float = 0.0


class Restless(torch.nn.Module):
    seen = 0

    def __init__(self):
        super().__init__()
        self.cell = torch.nn.LSTM(2, 2)
        self.register_buffer("turn", torch.ones(2, dtype=torch.complex64), persistent=False)
        self.start = self.heat = torch.ones(2, dtype=torch.bfloat16)
        self.torch_rng, self.numpy_rng = torch.Generator().manual_seed(1), np.random.default_rng(2)
        self.others = [random.Random(3), np.random.RandomState(4)]
        self.options = {"make": lambda: 1, "beta": 1.0}
        self.recent, self.counts = collections.deque(maxlen=2), np.zeros(3)
        self.hidden = [torch.nn.BatchNorm1d(1).requires_grad_(False)]  # in no state_dict
        self.carried, self.phase, self.act, self.fresh = None, Phase.WARM, torch.tanh, True

    def forward(self):
        self.seen += 1
        output, self.carried = self.cell(torch.rand(1, 2, generator=self.torch_rng), self.carried)
        self.turn *= 1j
        self.hidden[0].weight += 1
        output = self.hidden[0](output.T) + self.hidden[0].running_mean
        self.heat = self.heat * 0.5
        self.options["beta"] *= 0.9
        self.recent.append(Pair(self.others[0].random(), self.others[1].randn()))
        self.counts[self.numpy_rng.integers(3)] += 1
        if self.seen == 2:
            self.meter, self.groups, self.late = Meter(), collections.defaultdict(list), np.random.default_rng(5)
            self.phase, self.act, self.alias, self.cell.note = Phase.COLD, torch.relu, self.groups, {1, 2}
            self.drop, self.series = torch.nn.Dropout(1.0), list(range(7))
            del self.fresh
        if self.seen >= 2:
            self.register_buffer("cache", self.drop(torch.ones(self.seen)), persistent=False)
            self.series.append(len(self.cache))
            self.meter.total += self.late.random()
            self.alias[self.seen].append(self.options["make"]())
        shown = {
            name: getattr(self, name, None) for name in ("meter", "series", "groups", "fresh", "start", "heat", "turn")
        }
        rest = self.options["beta"], self.recent, self.counts, self.phase, getattr(self.cell, "note", None)
        return repr((self.act(output).tolist(), shown, rest))


def built():
    torch.manual_seed(0)
    module = Restless()
    return module, Attributes({"model": module})


def stored(attributes):
    return pack({"changes": attributes.changes()})


def as_bytes(attributes):
    return {name: array.tobytes() for name, array in stored(attributes).items()}


@pytest.mark.parametrize("stop", range(4))
@pytest.mark.parametrize("ahead", [0, 5])
def test_a_restored_module_goes_on_as_the_original(stop, ahead):
    (whole, watching), (resumed, restoring) = built(), built()
    for module, steps in ((whole, stop), (resumed, ahead)):
        for _ in range(steps):
            module()
    generator = resumed.torch_rng
    restoring.restore(unpack(stored(watching))["changes"])
    assert [resumed() for _ in range(3)] == [whole() for _ in range(3)]
    assert as_bytes(restoring) == as_bytes(watching)
    assert resumed.torch_rng is generator and watching.unsaved() == []


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.complex_numbers() | st.text(max_size=3) | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(st.integers(0, 3), inner),
    max_leaves=6,
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(VALUES, VALUES, VALUES)
def test_any_value_replaces_any_other(first, second, third):
    one, other = torch.nn.Module(), torch.nn.Module()
    one.value, other.value = first, unpack(pack({"copy": first}))["copy"]
    watching, restoring = Attributes({"model": one}), Attributes({"model": other})
    one.value, other.value = second, third
    restoring.restore(unpack(stored(watching))["changes"])
    assert repr(other.value) == repr(second)


def test_what_cannot_be_saved_is_named(monkeypatch):
    monkeypatch.setenv("API_TOKEN", "0123456789abcdef")
    module = torch.nn.Sequential(torch.nn.Identity())
    module.ticks, module.same, module.act = itertools.count(), lambda: 1, lambda: 2
    attributes = Attributes({"model": module})
    module.act, module.url, module[0] = lambda: 3, "x?0123456789abcdef", torch.nn.PReLU()
    module.register_forward_hook(lambda *_: None)
    assert attributes.unsaved() == [
        "model.0 (PReLU)",
        "model.act (function)",
        "model.ticks (count)",
        "model.url (secret)",
        "model.(hooks) (added)",
    ]
    assert b"0123456789abcdef" not in b"".join(as_bytes(attributes).values())
    attributes.accept()
    assert attributes.unsaved() == ["model.ticks (count)"]


def test_what_a_resume_makes_again_by_itself_is_kept():
    modules = [torch.nn.Module(), torch.nn.Module()]
    for module in modules:
        module.report, module.table = None, {}
    watching, restoring = (Attributes({"model": module}) for module in modules)
    for index, module in enumerate(modules):
        module.report = module.table["report"] = module.late = lambda index=index: index
    restoring.restore(unpack(stored(watching))["changes"])
    assert module.report() == module.table["report"]() == module.late() == 1


def test_a_cache_of_the_data_stays_out_of_the_checkpoint():
    rows = torch.utils.data.TensorDataset(torch.zeros(3))
    rows.loaded, rows.epoch = {}, 0
    attributes = Attributes({"data": torch.utils.data.Subset(rows, [0])})
    rows.epoch, rows.loaded[0] = 1, np.zeros(2**22)
    assert attributes.unsaved() == ["data.dataset.loaded (over 16 MB)"]
    assert b'"epoch"' in (saved := b"".join(as_bytes(attributes).values())) and len(saved) < 1000


def test_a_library_object_is_saved_by_its_state_dict():
    modules = [torch.nn.Linear(1, 1, bias=False) for _ in range(2)]
    for module in modules:
        module.inner = torch.optim.Adam(module.parameters())
        module.weight.grad = torch.ones(1, 1)
    watching, restoring = (Attributes({"model": module}) for module in modules)
    modules[0].inner.step()
    restoring.restore(unpack(stored(watching))["changes"])
    assert modules[1].inner.state[modules[1].weight]["exp_avg"].item() == pytest.approx(0.1)


def test_a_stock_model_and_its_data_add_nothing():
    from transformers import LlamaConfig, LlamaModel

    config = LlamaConfig(vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    model = LlamaModel(config)
    model.rows, model.table = [(index, "a") for index in range(20_000)], np.zeros(2**18)
    attributes = Attributes({"model": model})
    model(torch.tensor([[1, 2]]), output_hidden_states=True).last_hidden_state.sum().backward()
    assert (attributes.changes(), attributes.unsaved()) == (None, [])
    model.rows[5] = 0
    assert attributes.changes()
