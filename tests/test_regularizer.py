import pytest
import torch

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
