from copy import deepcopy

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import retilid
from retilid.geometry import layers

K = 8


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def slow_lid(x):
    x = x.detach().flatten(1).double().numpy()
    r = np.sort(cdist(x, x))[:, 1 : K + 1]
    return np.mean((K - 1) / np.log(r[:, -1:] / r).sum(1))


def assert_lids(table, outputs):
    np.testing.assert_allclose(table["lid"], [slow_lid(x) for x in outputs], rtol=1e-3)


@pytest.mark.parametrize("budget", [2**27, 1])
def test_each_call_is_measured_before_an_in_place_relu_changes_it(budget, monkeypatch):
    monkeypatch.setattr(layers, "MOST_ELEMENTS", budget)  # one pass, or one for each layer
    relu, conv, x = nn.ReLU(inplace=True), nn.Conv2d(2, 3, 3), torch.randn(65, 2, 6, 6)
    before = x.clone()
    table = retilid.lid_by_layer(nn.Sequential(relu, conv, relu), x, K)
    assert torch.equal(x, before)
    assert table[["layer", "call", "type"]].to_numpy().tolist() == [
        ["0", 1, "ReLU"],
        ["1", 1, "Conv2d"],
        ["0", 2, "ReLU"],
        ["(model)", 1, "Sequential"],
    ]
    y = conv(x.relu())
    assert_lids(table, [x.relu(), y, y.relu(), y.relu()])
    assert table["shape"][1] == (3, 4, 4)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(50, 4), nn.LSTM(4, 5, num_layers=2)

    def forward(self, ids, scale=1.0):
        steps, (state, _) = self.lstm(scale * self.words(ids).transpose(0, 1))
        windows = steps.transpose(0, 1).flatten(0, 1)
        return {
            "ids": ids,
            "state": state,
            "windows": windows,
            "mixed": steps.flatten(0, 1),
            "mean": steps.mean(),
        }


def test_tuples_dicts_and_tokens_with_inputs_on_any_axis():
    model, ids = Awkward(), torch.randint(50, (40, 3))
    table = retilid.lid_by_layer(model, {"ids": ids, "scale": 2.0}, K, layers=["lstm", "(model)"])
    steps, (state, cell) = model.lstm(2 * model.words(ids).transpose(0, 1))
    assert table["output"].tolist()[:5] == ["[0]", "[1][0]", "[1][1]", "['state']", "['windows']"]
    assert_lids(table[:5], [x.transpose(0, 1) for x in (steps, state, cell, state, steps)])
    assert table["lid"][5:].isna().all() and table["note"][5:].str.contains("no row").sum() == 2


def test_a_transformer_with_a_padding_mask():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    x, padding = torch.randn(30, 4, 8), torch.arange(4) > torch.randint(1, 4, (30, 1))
    table = retilid.lid_by_layer(model, (x, None, padding), K)
    assert table["lid"].notna().all() and "layers.0.linear1" in set(table["layer"])
    assert_lids(table[-1:], [model.eval()(x, None, padding)])


def test_wide_maps_are_projected_with_little_change():
    model = nn.Sequential(nn.Upsample(scale_factor=8), nn.Conv2d(1, 32, 3), nn.ReLU())
    x = torch.randn(100, 1, 4, 4)
    wide = model(x)
    assert wide[0].numel() > 3 * layers.MOST_COLUMNS
    assert retilid.lid_by_layer(model, x, K, layers="2")["lid"].item() == pytest.approx(
        slow_lid(wide), rel=0.03
    )


def test_arrays_and_loaders_give_the_same():
    model, x = nn.Linear(6, 4), torch.randn(33, 6)
    for inputs in (x.double().numpy(), DataLoader(TensorDataset(x, torch.arange(33)), 8), iter(x.split(5))):
        assert_lids(retilid.lid_by_layer(model, inputs, K), [model(x)])


class Restless(nn.Module):
    def __init__(self, fails):
        super().__init__()
        self.fails = fails
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        if self.fails:
            raise ZeroDivisionError
        return x + torch.randn_like(x)


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(fails):
    model, x = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout().eval(), Restless(fails)), torch.randn(30, 6)
    before, random_state = deepcopy(model.state_dict()), torch.get_rng_state()
    if fails:
        with pytest.raises(ZeroDivisionError):
            retilid.lid_by_layer(model, x, K)
    else:
        assert retilid.lid_by_layer(model, x, K)["lid"].notna().all()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == [True, True, False, True]
    assert not any(module._forward_hooks for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_dead_layer_is_noted_and_spoils_no_other():
    model = nn.Sequential(nn.Linear(6, 4), nn.Threshold(99, 0), nn.Threshold(99, torch.nan))
    table = retilid.lid_by_layer(model, torch.randn(30, 6), K)
    assert table["lid"].isna().tolist() == [False, True, True, True]
    assert "30 of 30 rows have an exact duplicate" in table["note"][1] and "NaN" in table["note"][2]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (torch.eye(6), {}, "one less than the 6 rows"),
        (torch.eye(6), {"layers": ["relu"]}, "Unknown layer 'relu'"),
        ((torch.eye(6), torch.eye(5)), {}, "tensors of one length"),
        (TensorDataset(torch.eye(6)), {}, "Put it in a DataLoader"),
        ("scans", {}, "inputs must be a tensor"),
    ],
)
def test_bad_input_is_refused(inputs, options, message):
    with pytest.raises(retilid.RetilidError, match=message):
        retilid.lid_by_layer(nn.Linear(6, 4), inputs, **options)
