import pytest
import torch
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from lightly.transforms import SimCLRTransform
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

from retilid import LIDRegularizer, RetilidError

FORMS = {
    "rms": lambda lids: lids.log().square().mean().sqrt(),
    "mean_abs": lambda lids: lids.log().abs().mean(),
    "direct": lambda lids: lids.mean(),
}


def features(rows, seed=0, dimensions=6):
    return torch.randn(rows, dimensions, generator=torch.Generator().manual_seed(seed))


def slow_lids(batch, queue, k):
    lids = []
    for i, row in enumerate(batch):
        others = torch.cat([batch[:i], batch[i + 1 :], *queue]).detach()
        r = (row - others).norm(dim=1).sort().values[:k]
        lids.append(r.mean() / (r[-1] - r.mean()))
    return torch.stack(lids)


@pytest.mark.parametrize("form", FORMS)
def test_value_and_gradient_match_a_slow_version(form):
    batch = features(20).requires_grad_()
    ours, slow = LIDRegularizer(5, form)(batch), FORMS[form](slow_lids(batch, [], 5))
    torch.testing.assert_close(ours, slow, rtol=1e-4, atol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(r, batch)[0] for r in (ours, slow)), rtol=1e-3, atol=1e-5
    )


def test_queue_waits_for_k_then_keeps_the_newest_rows():
    regularizer, batches = LIDRegularizer(k=9, queue_size=8), [features(4, seed) for seed in range(5)]
    values = [regularizer(batch) for batch in batches]
    assert values[0] == values[1] == 0  # 3, then 7 neighbours
    for step in (2, 3, 4):
        expected = FORMS["rms"](slow_lids(batches[step], batches[step - 2 : step], 9))
        torch.testing.assert_close(values[step], expected, rtol=1e-4, atol=0)


def test_queue_is_saved_and_rests_in_eval_mode():
    first, second = (LIDRegularizer(k=9, queue_size=8) for _ in range(2))
    first(features(8))
    first.eval()(features(8, 1))
    second.load_state_dict(first.state_dict())
    assert torch.equal(second.queue, features(8))


def test_k_is_never_capped():
    with pytest.raises(RetilidError, match="k=32 does not fit 32 rows"):
        LIDRegularizer(k=32)(features(32))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "batch", [torch.ones(12, 4), torch.eye(12), features(6).repeat(2, 1), features(2).repeat(6, 1) * 1e4]
)
def test_degenerate_batches_stay_finite(batch, form):
    batch = batch.clone().requires_grad_()
    value = LIDRegularizer(5, form)(batch)
    value.backward()
    assert value.isfinite() and batch.grad.isfinite().all()


def test_autocast_does_not_reach_the_distances():
    batch = features(32, dimensions=2048) + 10
    with torch.autocast("cpu", torch.bfloat16):
        inside = LIDRegularizer(8)(batch)
    assert inside.dtype == torch.float32 and inside == LIDRegularizer(8)(batch)


def test_normalised_rows_ignore_their_lengths():
    batch, lengths = features(20), features(20, 1, 1).exp()
    expected = FORMS["rms"](slow_lids(batch / batch.norm(dim=1, keepdim=True), [], 5))
    torch.testing.assert_close(
        LIDRegularizer(5, normalize=True)(batch * lengths), expected, rtol=1e-4, atol=0
    )


def test_a_partner_can_be_left_out_of_the_neighbours():
    batch = torch.cat([features(10), features(10) + 1e-3])
    (regularizer := LIDRegularizer(5, skip_partner=True))(batch)
    for row in (0, 13):
        without = torch.cat([batch[row, None], batch[[i for i in range(20) if i % 10 != row % 10]]])
        torch.testing.assert_close(regularizer.lids[row], slow_lids(without, [], 5)[0], rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("rows", "options"), [(1, {}), (8, {}), (2, {"skip_partner": True}), (1, {"queue_size": 4})]
)
def test_a_short_batch_counts_for_nothing_and_spoils_no_later_one(rows, options):
    regularizer, short = LIDRegularizer(8, **options), features(rows, 1).requires_grad_()
    regularizer(features(20))
    value = regularizer(short)
    value.backward()
    assert value == 0 and not short.grad.any() and len(regularizer.lids) == 0
    assert regularizer(features(20, 2)) > 0


def test_one_row_takes_its_neighbours_from_the_queue():
    regularizer = LIDRegularizer(8, "direct", queue_size=20)
    regularizer(features(20))
    expected = slow_lids(features(1, 1), [features(20)], 8)[0]
    torch.testing.assert_close(regularizer(features(1, 1)), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("last_batch", [1, 2])
def test_the_term_joins_lightlys_simclr_loop(last_batch):
    """The steps of lightly's SimCLR example, with a small backbone, and a loader that drops nothing."""

    def train(beta):
        torch.manual_seed(0)
        transform = SimCLRTransform(input_size=16, gaussian_blur=0.0)
        pictures = torch.randint(256, (24 + last_batch, 16, 16, 3), dtype=torch.uint8).numpy()
        loader = DataLoader([transform(Image.fromarray(x)) for x in pictures], batch_size=12, shuffle=True)
        backbone = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        head, criterion, regularizer = SimCLRProjectionHead(16, 16, 8), NTXentLoss(), LIDRegularizer(k=8)
        optimizer = torch.optim.SGD([*backbone.parameters(), *head.parameters()], lr=0.06)
        for _ in range(2):
            for views in loader:
                y = backbone(torch.cat(views))
                term = regularizer(y)
                (criterion(*head(y).chunk(2)) - beta * term).backward()
                optimizer.step()
                optimizer.zero_grad()
                expected = FORMS["rms"](slow_lids(y, [], 8)).item() if len(y) == 24 else 0
                assert term.item() == pytest.approx(expected, rel=1e-3)
        return backbone[0].weight

    without, with_term = train(beta=0), train(beta=0.1)
    assert with_term.isfinite().all() and not torch.allclose(with_term, without)
