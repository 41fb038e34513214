"""What a CUDA graph needs, shown without a GPU. Tensors on the meta device have no values, so a step that reads one,
indexes by a mask or mixes in a tensor from the host raises there."""

import pytest
import torch
from torch.optim import optimizer

import moco
import pec_cdc
import promatch
import wrn
from fewlabels import devices

META, CPU, SHAPE = torch.device("meta"), torch.device("cpu"), (3, 16, 16)


@pytest.fixture(scope="module", autouse=True)
def fused_optimisers_on_meta():
    """torch.optim refuses the meta device, and some of its fused kernels have no implementation there."""
    library = torch.library.Library("aten", "IMPL")
    for name in ("_fused_sgd_", "_fused_sgd_.tensor_lr", "_fused_adamw_", "_fused_adamw_.tensor_lr"):
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "Meta"):
            library.impl(name, lambda *args, **kwargs: None, "Meta")
    supported = [*optimizer._get_fused_kernels_supported_devices(), "meta"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(optimizer, "_get_fused_kernels_supported_devices", lambda: supported)
        yield
    library._destroy()


def batch(device, frozen=False):
    """Six images, or their rows for a frozen encoder; and their labels."""
    rows = torch.arange(6, device=device)
    return rows if frozen else torch.randint(256, (6, *SHAPE), dtype=torch.uint8, device=device), rows % 3


def make_promatch(flags, device):
    args = promatch.parse_args(flags.split())
    model = devices.to_device(promatch.ProMatch(args, wrn.Encoder("cnn-6-4"), list("abc"), SHAPE), device)
    if args.freeze:
        model.views = promatch.feature_views(torch.randn(20, model.frozen.dim, device=device), 20)
    return model, *batch(device, args.freeze)


def make_moco(flags, device):
    args = moco.parse_args(f"--hidden 16 --queue 12 {flags}".split())
    return devices.to_device(moco.MoCo(args, wrn.Encoder("cnn-6-4")), device), batch(device)[0]


def make_pec_cdc(flags, device):
    args = pec_cdc.parse_args(f"--weights none --n-clusters 3 {flags}".split())
    model = devices.to_device(pec_cdc.PECCDC(args, wrn.Encoder("cnn-6-4"), 20, SHAPE), device)
    if args.freeze:
        model.view_features(torch.randn(20, model.whiten.dim, device=device), torch.randint(20, (20, 3), device=device))
    return model, *batch(device, args.freeze)


def assert_steps(step, optimiser, *inputs):
    updates = []
    for inner in optimiser.inner:
        inner.register_step_post_hook(lambda inner, *_: updates.append(inner))
    statistics = step(*inputs)
    assert statistics and all(value.is_meta and value.shape == () for value in statistics.values())
    assert updates == optimiser.inner and all(p.grad is None for p in optimiser.parameters)


@pytest.mark.parametrize(
    "flags",
    [
        "--preset cifar10",
        "--preset cifar100-small --augment fixed --strong-views 2",
        "--optimiser muon --labelled-view strong --debias 0.5 --ramp",
        "--preset fixmatch --optimiser sgd",
        "--preset supervised --labelled-view weak",
        "--preset frozen",
    ],
)
def test_a_promatch_step_never_waits_for_the_host(flags):
    model, x, y = make_promatch(flags, META)
    assert_steps(*promatch.make_step(model, META), x, y, x, y, 1, 0)


@pytest.mark.parametrize("flags", ["--preset cifar", "--optimiser muon --view strokes --projector-norm"])
def test_a_moco_step_never_waits_for_the_host(flags):
    model, x = make_moco(flags, META)
    assert_steps(*moco.make_step(model, META), x, 1, 0.99)


@pytest.mark.parametrize(
    "flags",
    [
        "--variant pec-cdc --optimiser adamw",
        "--variant cdc --optimiser sgd",
        "--variant pec-clu-cdc --optimiser muon",
        "--variant pec-neighbours --optimiser muon",
        *(f"--variant {variant} --preset frozen" for variant in pec_cdc.VARIANTS),
    ],
)
def test_a_pec_cdc_step_never_waits_for_the_host(flags):
    model, x, cluster = make_pec_cdc(flags, META)
    assert_steps(*pec_cdc.make_step(model, META), x, cluster, 1)


def test_the_meta_device_catches_a_read_by_the_host(monkeypatch):
    monkeypatch.setattr(promatch, "masked_cross_entropy", lambda logits, target, mask: logits.sum() * mask.any().item())
    model, x, y = make_promatch("--preset frozen", META)
    with pytest.raises(RuntimeError, match="meta"):
        promatch.make_step(model, META)[0](x, y, x, y, 1, 0)


def assert_one_graph(function, *inputs):
    """`function` compiles without a break and, from the same seed, gives what it gives uncompiled."""
    torch.compiler.reset()
    owner, results = function.__self__, []
    state = {name: tensor.clone() for name, tensor in owner.state_dict().items()}
    for version in (function, torch.compile(function, fullgraph=True, dynamic=False, backend="eager")):
        owner.load_state_dict(state)
        torch.manual_seed(0)
        results.append(version(*inputs))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "flags", ["--preset cifar10 --debias 0.5 --ramp", "--augment fixed --lambda-pc 0", "--preset frozen"]
)
def test_promatchs_losses_and_views_compile_to_one_graph(flags):
    model, x, y = make_promatch(flags, CPU)
    assert_one_graph(model.forward, x, y, x, torch.tensor(0.5))


@pytest.mark.parametrize("view", ["moco", "strokes"])
def test_mocos_loss_and_views_compile_to_one_graph(view):
    model, x = make_moco(f"--view {view} --key-groups 2", CPU)
    assert_one_graph(model.forward, x)


@pytest.mark.parametrize("flags", ["--variant pec-cdc", "--variant pec-clu-cdc --preset frozen"])
@pytest.mark.parametrize("stream", ["semantic_stream", "calibration_stream"])
def test_pec_cdcs_losses_and_views_compile_to_one_graph(stream, flags):
    model, x, cluster = make_pec_cdc(flags, CPU)
    assert_one_graph(getattr(model, stream), x, cluster)
