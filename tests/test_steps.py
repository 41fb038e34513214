"""What a CUDA graph and the compiler need of each script's `update`, shown without a GPU."""

import copy

import pytest
import torch
from pretend_gpu import DEVICE, Misplaced, pretend_gpu
from runs import first_step

import pec_cdc
from fewlabels import devices
from fewlabels.optimisers import Optimiser

FROZEN = "--preset frozen --weights none"
STEPS = [
    ("promatch", "--preset cifar10"),
    ("promatch", "--preset cifar100-small --augment fixed --strong-views 2"),
    ("promatch", "--optimiser muon --labelled-view strong --debias 0.5 --ramp"),
    ("promatch", "--preset fixmatch --optimiser sgd"),
    ("promatch", "--preset supervised --labelled-view weak"),
    ("promatch", "--guesser learner --augment glimpse --contrast 1 --warm-up 0.5"),
    ("promatch", FROZEN),
    ("pec_cdc", "--preset scratch"),
    ("freematch", ""),
    ("freematch", f"--threshold flexmatch {FROZEN}"),
    ("moco", "--preset cifar"),
    ("moco", "--optimiser muon --view strokes --projector-norm"),
    ("pec_cdc", "--variant pec-cdc --optimiser adamw"),
    ("pec_cdc", "--variant cdc --optimiser sgd"),
    ("pec_cdc", "--variant pec-clu-cdc --optimiser muon"),
    ("pec_cdc", "--variant pec-neighbours --optimiser muon"),
    *(("pec_cdc", f"--variant {variant} {FROZEN}") for variant in pec_cdc.VARIANTS),
]
COMPILED = [
    ("promatch", "--preset cifar10 --debias 0.5 --ramp"),
    ("promatch", "--augment fixed --lambda-pc 0"),
    ("promatch", "--preset fast"),
    ("promatch", FROZEN),
    ("freematch", FROZEN),
    ("moco", "--view moco --key-groups 2"),
    ("moco", "--view strokes --key-groups 2"),
    ("pec_cdc", "--variant pec-cdc"),
    ("pec_cdc", f"--variant pec-clu-cdc {FROZEN}"),
]


@pytest.fixture(autouse=True)
def brief_start(monkeypatch):
    monkeypatch.setattr(pec_cdc, "START_STEPS", 1)


def optimiser_of(update):
    return next(part for part in update.args if isinstance(part, Optimiser))


@pytest.mark.parametrize(("script", "flags"), STEPS)
def test_a_step_never_waits_for_the_host(script, flags, bars, tmp_path):
    with pretend_gpu() as gpu:
        update, inputs = first_step(script, bars, tmp_path, *flags.split(), "--device", "cuda")
        parameters = optimiser_of(update).parameters
        before = [p.clone() for p in parameters]
        with gpu.capture():
            statistics = update(*inputs)
        assert statistics and all(value.device == DEVICE and value.shape == () for value in statistics.values())
        assert all(p.grad is None for p in parameters) and not all(map(torch.equal, before, parameters))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.long().bincount(),
        lambda x: x[torch.arange(2)],
        lambda x: torch.tensor([1, 2], device=x.device),
    ],
)
def test_the_capture_catches_a_wait_for_the_host(mistake):
    with pretend_gpu() as gpu, gpu.capture(), pytest.raises(Misplaced, match="inside a step"):
        mistake(torch.ones(3, device=DEVICE))


@pytest.mark.parametrize(("script", "flags"), COMPILED)
def test_the_views_and_losses_compile_to_one_graph_that_gives_the_same_step(script, flags, bars, tmp_path):
    update, inputs = first_step(script, bars, tmp_path, *flags.split(), "--precision", "fp32")
    graphs, results = [], []

    def backend(graph, examples):
        graphs.append(str(graph.graph))
        return graph

    torch.compiler.reset()
    twin = copy.deepcopy(update)
    for step, version in ((update, update), (twin, torch.compile(twin, dynamic=False, backend=backend))):
        torch.manual_seed(0)
        results.append((version(*inputs), optimiser_of(step).parameters))
    torch.testing.assert_close(*results)
    # The first graph runs from the images to the loss. Only the optimiser's step and what follows it lie beyond.
    assert "cross_entropy" in graphs[0] or "logaddexp" in graphs[0]
    assert not any(word in graph for graph in graphs[1:] for word in ("rand", "conv2d", "linear", "log_softmax"))


@pytest.mark.parametrize(
    ("script", "flags"), [("promatch", "--preset supervised --precision fp16"), ("pec_cdc", FROZEN)]
)
def test_nothing_is_left_to_compile_when_the_graph_is_captured(script, flags, bars, tmp_path):
    update, inputs = first_step(script, bars, tmp_path, *flags.split())
    torch.compiler.reset()
    step = torch.compile(update, dynamic=False, backend="eager")
    for _ in range(devices.WARM_UP_STEPS):
        step(*inputs)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert all(value.isfinite() for value in step(*inputs).values())
