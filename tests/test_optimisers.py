import copy
import io
import math

import pytest
import torch
from torch import nn

from fewlabels import devices
from fewlabels.optimisers import NAMES, Optimiser, follow, orthogonalise


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network():
    """A body and a head, laid out in memory as in a run. The body has a wide filter and a tall one."""
    body = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 6, 1), nn.Flatten())
    return devices.to_device(nn.Sequential(body, nn.Linear(54, 2)), torch.device("cpu"))


def loss(model, step):
    x = torch.randn(8, 3, 5, 5, generator=torch.Generator().manual_seed(step))
    return (model(x) - x[:, :2, 2, 2]).square().mean()


def update(optimiser, loss, lr_share=1):
    optimiser.scaled(loss).backward()
    optimiser.step(lr_share)


def assert_same_weights(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("clip", [0, 0.1])
@pytest.mark.parametrize(("name", "nesterov"), [("sgd", True), ("sgd", False), ("adamw", True)])
def test_updates_equal_plain_torch(name, nesterov, clip):
    model = network()
    twin = copy.deepcopy(model).to(memory_format=torch.contiguous_format)
    ours = Optimiser(name, [(model[0], 0.01), (model[1], 0.03)], 0.1, clip, nesterov)
    groups = [
        {"params": [p], "peak": rate, "weight_decay": 0.1 if p.ndim > 1 else 0}
        for part, rate in zip(twin, (0.01, 0.03), strict=True)
        for p in part.parameters()
    ]
    theirs = torch.optim.SGD(groups, momentum=0.9, nesterov=nesterov) if name == "sgd" else torch.optim.AdamW(groups)
    for step, scale in enumerate([1, 0.5, torch.tensor(0.25), 0, 1]):
        update(ours, loss(model, step), scale)
        theirs.zero_grad()
        loss(twin, step).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(twin.parameters(), clip) > clip
        for group in theirs.param_groups:
            group["lr"] = group["peak"] * float(scale)
        theirs.step()
        assert_same_weights(model, twin)


def by_singular_values(matrix):
    """Newton–Schulz applies one odd polynomial to each singular value, five times."""
    u, s, v = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / s.norm()
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s @ v).float()


@pytest.mark.parametrize("shape", [(8, 72), (72, 8), (16, 20), (1, 9)])
@pytest.mark.parametrize("scale", [1e-2, 1e4])
def test_orthogonalise_keeps_directions_and_brings_singular_values_near_one(shape, scale):
    gradient = scale * torch.randn(shape)
    before, result = gradient.clone(), orthogonalise(gradient)
    values = torch.linalg.svdvals(result)
    assert values.min() > 0.65 and values.max() < 1.25
    torch.testing.assert_close(result, by_singular_values(gradient), atol=1e-3, rtol=0)
    assert torch.equal(gradient, before)


def test_a_zero_gradient_stays_zero():
    assert not orthogonalise(torch.zeros(4, 9)).any()


def test_muon_equals_a_plain_transcription():
    model = network()
    twin, ours = copy.deepcopy(model), Optimiser("muon", [(model, 0.02)], 0.1)
    momenta = {p: torch.zeros_like(p) for p in twin.parameters() if p.ndim == 4}
    rest = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in twin.parameters() if p.ndim < 4]
    adamw = torch.optim.AdamW(rest, lr=0.01)
    for step in range(4):
        update(ours, loss(model, step), 0.5)
        twin.zero_grad()
        loss(twin, step).backward()
        adamw.step()
        for p, momentum in momenta.items():
            change = by_singular_values((p.grad + 0.9 * momentum.mul_(0.9).add_(p.grad)).flatten(1))
            p.data -= 0.01 * (0.2 * math.sqrt(max(change.shape)) * change.reshape(p.shape) + 0.1 * p.data)
        assert_same_weights(model, twin, 1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_frozen_weights_stay_and_the_others_learn(name):
    model = network()
    frozen = model[0][0].requires_grad_(False).weight
    before, first, optimiser = frozen.clone(), loss(model, 0).item(), Optimiser(name, [(model, 0.02)], 0.01)
    for _ in range(40):
        update(optimiser, loss(model, 0))
    assert torch.equal(frozen, before) and loss(model, 0) < first / 10
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("done", [0, 3])
@pytest.mark.parametrize("name", NAMES)
def test_a_restored_optimiser_takes_identical_steps(name, done):
    models, file = [network(), network()], io.BytesIO()
    original, restored = (Optimiser(name, [(m[0], 0.01), (m[1], 0.03)], 0.1, clip=1) for m in models)
    for step in range(done):
        update(original, loss(models[0], step), 0.5)
    torch.save([models[0].state_dict(), original.state_dict()], file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    models[1].load_state_dict(weights)
    restored.load_state_dict(state)
    for step in range(done, done + 3):
        update(original, loss(models[0], step), 1 / (1 + step))
        update(restored, loss(models[1], step), 1 / (1 + step))
    assert_same_weights(*models, tolerance=0)


@pytest.mark.parametrize("name", NAMES)
def test_with_loss_scaling_an_overflow_skips_the_step(name):
    model = network()
    twin = copy.deepcopy(model)
    scaled, plain = (Optimiser(name, [(m, 0.01)], 0.1, clip=0.1) for m in (model, twin))
    scaled.scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    update(scaled, loss(model, 0) * math.inf)
    loss(twin, 0)  # BatchNorm has seen that batch all the same
    assert_same_weights(model, twin, tolerance=0)
    assert scaled.scaler.get_scale() == 512
    for step in (1, 2):
        update(scaled, loss(model, step))
        update(plain, loss(twin, step))
    assert_same_weights(model, twin)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("place", [0, -1], ids=["a filter", "a bias"])
def test_in_fp16_one_bad_gradient_skips_the_update_of_every_weight(name, bad, place):
    """Clipping spreads it to all the gradients, so Muon's weights and AdamW's must be skipped together."""
    model = network()
    optimiser = Optimiser(name, [(model, 0.01)], 0.1, clip=5, dtype=torch.float16)
    update(optimiser, loss(model, 0))
    before = copy.deepcopy([optimiser.parameters, optimiser.state_dict()["state"]])
    with list(model.parameters())[place].register_hook(lambda gradient: gradient * bad):
        update(optimiser, loss(model, 1))
    torch.testing.assert_close([optimiser.parameters, optimiser.state_dict()["state"]], before, atol=0, rtol=0)
    update(optimiser, loss(model, 2))
    assert all(p.isfinite().all() for p in model.parameters()) and not torch.equal(
        optimiser.parameters[0], before[0][0]
    )


@pytest.mark.parametrize("decay", [0.0, 0.9, 1.0])
def test_follow_averages_weights_and_statistics(decay):
    average, model = network(), network()
    loss(model, 0)  # moves BatchNorm's statistics
    old, new = copy.deepcopy(average.state_dict()), copy.deepcopy(model.state_dict())
    follow(average, model, torch.tensor(decay))
    for name, t in average.state_dict().items():
        if t.is_floating_point():
            torch.testing.assert_close(t, decay * old[name] + (1 - decay) * new[name])
    torch.testing.assert_close(model.state_dict(), new, atol=0, rtol=0)
