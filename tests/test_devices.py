import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fewlabels import devices, messages, ranks
from fewlabels.features.encoder import Encoder
from fewlabels.messages import BadInput

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


def take(count, rows, size, key=(0, 1), start=0):
    return torch.stack(list(itertools.islice(devices.batches(rows, size, key, start), count)))


def pretend_rank(monkeypatch, rank, world_size):
    monkeypatch.setattr(ranks, "rank", lambda: rank)
    monkeypatch.setattr(ranks, "world_size", lambda: world_size)


# ---------------------------------------------------------------- batches


@pytest.mark.parametrize(("n", "size"), [(40, 8), (37, 8), (5, 16), (1, 4), (1024, 2)])
def test_each_pass_covers_every_row_once_in_a_new_order(n, size):
    rows = 3 * torch.arange(n) + 7
    stream = take(4 * n // size + 1, rows, size)
    assert stream.shape[1] == size
    passes = stream.flatten()[: 4 * n].view(4, n)
    assert torch.equal(passes.sort().values, rows.expand(4, n))
    assert n <= 5 or len(passes.unique(dim=0)) == 4


@pytest.mark.parametrize(("n", "size"), [(37, 8), (3, 16), (601, 2)])
def test_over_a_long_run_all_rows_are_used_alike(n, size):
    counts = take(1200, torch.arange(n), size).flatten().bincount(minlength=n)
    assert (counts - 1200 * size / n).abs().max() <= 3


@pytest.mark.parametrize(("n", "size"), [(37, 8), (3, 16), (601, 2)])
def test_any_start_continues_the_same_stream(n, size):
    rows = torch.arange(n)
    whole = take(620, rows, size)
    for start in (1, 100, *range(254, 262), 299, 300, 301, 512, 518, 600):  # around the joins between shuffles
        assert torch.equal(take(12, rows, size, start=start), whole[start : start + 12])


def test_the_order_depends_on_the_key_alone():
    rows = torch.arange(50)
    torch.manual_seed(0)
    state, first = torch.get_rng_state(), take(5, rows, 10, (3, 1))
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    assert torch.equal(take(5, rows, 10, (3, 1)), first)
    for key in [(3, 2), (4, 1), (1, 3)]:
        assert not torch.equal(take(5, rows, 10, key), first)


def test_ranks_split_the_batch_that_one_process_would_get(monkeypatch):
    rows, shares = torch.arange(37), []
    whole = take(20, rows, 12, start=250)
    for rank in range(3):
        pretend_rank(monkeypatch, rank, 3)
        shares.append(take(20, rows, 12, start=250))
    assert torch.equal(torch.cat(shares, 1), whole)
    ranks.check_batches(12, 3)
    with pytest.raises(BadInput, match="batch of 8 does not divide among 3"):
        ranks.check_batches(12, 8)


# ---------------------------------------------------------------- inference


@pytest.mark.parametrize("shape", [(1, 4), (5000, 4), (19, 1, 128, 128), (2, 1, 400, 400)], ids=str)
def test_infer_equals_one_call_but_works_in_chunks(shape):
    torch.manual_seed(0)
    x, weight, sizes = torch.randint(256, shape, dtype=torch.uint8), torch.ones(3, requires_grad=True), []

    def function(chunk):
        sizes.append(len(chunk))
        return (chunk.flatten(1)[:, :3] * weight).half()

    result = devices.infer(function, x, CPU, footprint=max(devices.HEAD_FOOTPRINT, 32 * x[0].numel()))
    assert result.dtype == torch.float32 and not result.requires_grad
    assert torch.equal(result, x.flatten(1)[:, :3].float())
    assert sum(sizes) == len(x) and (len(sizes) > 1 or len(x) == 1)


def test_chunks_shrink_as_the_networks_largest_activation_grows():
    largest = {}
    for width in (4, 64):
        encoder, sizes = Encoder((3, 32, 32), f"cnn-6-{width}"), []
        assert encoder.footprint == width * 32 * 32
        encoder.register_forward_pre_hook(lambda _, inputs, sizes=sizes: sizes.append(len(inputs[0])))
        encoder.embed(torch.zeros(100, 3, 32, 32, dtype=torch.uint8))
        largest[width] = max(sizes)
    assert largest == {4: 100, 64: devices.CPU_CHUNK // (64 * 32 * 32)}


@pytest.mark.parametrize(("seconds", "lines"), [(0.01, 0), (20, 3)])
def test_only_long_inference_shows_its_progress(seconds, lines, monkeypatch, capsys):
    clock = itertools.count(step=seconds)
    monkeypatch.setattr(messages, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    devices.infer(torch.neg, torch.ones(3, 1), CPU, footprint=devices.CPU_CHUNK)
    shown = capsys.readouterr().err.splitlines()
    assert [line.split()[1] for line in shown] == ["1/3", "2/3", "3/3"][:lines]
    assert all(line.endswith(" left") for line in shown)


@pytest.mark.parametrize("n", [1, 2, 4, 9, 10])
def test_ranks_share_inference_and_each_gets_the_whole_result(monkeypatch, n):
    x, parts = torch.arange(2.0 * n).view(n, 2), {}

    def gather(part):
        parts[ranks.rank()] = part
        return torch.cat([parts.get(rank, part) for rank in range(3)])

    monkeypatch.setattr(ranks, "gather", gather)
    results = []
    for rank in [0, 1, 2] * 2:  # the first round collects each rank's part
        pretend_rank(monkeypatch, rank, 3)
        results.append(ranks.shared(torch.neg, x))
    assert all(torch.equal(result, -x) for result in results[3:])
    assert {len(part) for part in parts.values()} == {-(-n // 3)}


# ---------------------------------------------------------------- devices, precision and the step


def test_without_a_gpu_auto_is_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.start("auto") == devices.start("cpu") == CPU


@pytest.mark.parametrize("name", ["cuda", "cuda:1", "cuda:x", "cuda:-1", "gpu", ""])
def test_a_device_that_is_not_there_is_refused(monkeypatch, name):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(BadInput, match=f"--device {name} is not here"):
        devices.start(name)


def pretend_card(monkeypatch, name, capability):
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_name": name,
        "get_device_capability": capability,
        "get_arch_list": ["sm_75", "sm_80", "sm_90a", "sm_120", "compute_120"],
    }
    for question, answer in answers.items():
        monkeypatch.setattr(torch.cuda, question, lambda *_, answer=answer: answer)


def test_a_card_that_torch_has_no_kernels_for_gets_one_line(monkeypatch, capsys):
    pretend_card(monkeypatch, "Tesla V100", (7, 0))
    assert devices.choose("auto") == CPU and not devices.is_gpu("auto")
    (line,) = capsys.readouterr().out.splitlines()
    assert "running on the CPU" in line and "no kernels for the Tesla V100 (sm_70)" in line
    with pytest.raises(BadInput, match="no kernels for the Tesla V100"):
        devices.choose("cuda")


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (12, 1)])
def test_a_card_that_torch_has_kernels_for_is_used(capability, monkeypatch, capsys):
    pretend_card(monkeypatch, "a card", capability)
    assert devices.choose("auto") == CUDA and not capsys.readouterr().out


def test_an_apple_machine_says_that_it_runs_on_its_cpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.choose("cpu") == CPU and not capsys.readouterr().out
    assert devices.choose("auto") == CPU
    (line,) = capsys.readouterr().out.splitlines()
    assert "CPU" in line and "Apple" in line


def test_equal_keys_repeat_the_draws_and_others_do_not():
    def draws(keys):
        devices.seed(CPU, *keys)
        return tuple(torch.rand(4).tolist())

    keys = list(itertools.product([0, 1, 2, 2**32], range(30), range(3)))
    first = [draws(key) for key in keys]
    assert len(set(first)) == len(keys) and [draws(key) for key in keys] == first


@pytest.mark.parametrize(("major", "dtype"), [(7, torch.float16), (8, torch.bfloat16), (9, torch.bfloat16)])
def test_only_cards_with_native_bf16_use_it(monkeypatch, major, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    assert devices.dtype_for("auto", CUDA) == devices.dtype_for("gpu-only", CUDA) == dtype


@pytest.mark.parametrize(
    ("precision", "native", "dtype"),
    [
        ("auto", False, torch.float32),
        ("auto", True, torch.bfloat16),
        ("gpu-only", True, torch.float32),
        ("fp32", True, torch.float32),
        ("bf16", False, torch.bfloat16),
    ],
)
def test_a_cpu_stays_in_fp32_unless_it_has_bf16_instructions(precision, native, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    with devices.autocast(CPU, devices.dtype_for(precision, CPU)):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == dtype


def test_to_device_makes_filters_channels_last():
    model = devices.to_device(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Linear(2, 2)), CPU)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(("free", "moved"), [(1000, True), (600, False)])
def test_data_moves_to_the_gpu_only_if_it_leaves_half_free(monkeypatch, free, moved):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 10_000))
    data = SimpleNamespace(nbytes=400, to=lambda device: device)
    assert devices.place(data, CUDA) is (CUDA if moved else data)
    assert devices.place(data, CPU) is CPU


def test_compiling_happens_only_when_asked_for(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: lambda x: "compiled")
    assert [devices.replayed(abs, CPU, compiled)(-2) for compiled in (True, False)] == ["compiled", 2]


def test_a_replayed_step_gets_numbers_as_tensors():
    step = devices.replayed(lambda x, rate: {"x": x, "rate": rate}, CPU)
    for rate in (1, 0.5, 0.25, 0):
        result = step(torch.arange(3), rate)
        torch.testing.assert_close(result, {"x": torch.arange(3), "rate": torch.tensor(float(rate))})


def test_collectives_do_nothing_in_one_process():
    x = torch.arange(4.0)
    ranks.average([x])
    assert (ranks.rank(), ranks.world_size()) == (0, 1)
    assert ranks.gather(x).tolist() == [0, 1, 2, 3] and ranks.from_rank_zero(lambda: "ours") == "ours"
