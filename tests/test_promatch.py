import copy
import json
import math
from collections import Counter, deque

import numpy as np
import pytest
import torch
from runs import answers, assert_same_weights, first_step, last, rows, train, weights
from sklearn.metrics import precision_recall_fscore_support

import image_data
import promatch
from fewlabels import label_split, monitors
from fewlabels.features.trunk import Trunk, Views


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def run(bars, tmp_path_factory):
    return train("promatch", bars, tmp_path_factory.mktemp("run"), "--tau", 0.4)


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def cosine(a, b):
    return dot(a, b) / math.sqrt(dot(a, a) * dot(b, b))


def bhattacharyya(p, q):
    return sum(math.sqrt(a * b) for a, b in zip(p, q, strict=True))


def sharpened(p, temperature):
    powers = [value ** (1 / temperature) for value in p]
    return [power / sum(powers) for power in powers]


def cross_entropy(target, logits):
    log_total = math.log(sum(map(math.exp, logits)))
    return -dot(target, [logit - log_total for logit in logits])


def mean_of(vectors):
    return [sum(column) / len(vectors) for column in zip(*vectors, strict=True)]


def assert_near(tensor, expected):
    np.testing.assert_allclose(tensor.detach(), expected, rtol=1e-4, atol=1e-6)


def plain_prototype_target(z_s, z_p, c_s, c_p):
    """Eq. 4's target and mask for one image. The prototypes are dicts, which leave out the empty queues."""
    i = max(c_s, key=lambda c: cosine(z_s, c_s[c]))
    j = max(c_p, key=lambda c: bhattacharyya(z_p, c_p[c]))
    return c_p[j], bool(i == j == np.argmax(c_p[j]))


# ---------------------------------------------------------------- the equations


@pytest.mark.parametrize("length", [1, 4])
def test_queues_equal_a_deque_for_each_class(length):
    queues, plain = promatch.PrototypeQueues(4, length, 5), [deque(maxlen=length) for _ in range(4)]
    for size in (1, 2, 3, 40, 1, 5, 17):  # 40 overflows every queue in one push; class 3 never comes
        features, predictions, y = torch.randn(size, 5), torch.rand(size, 4), torch.randint(3, (size,))
        queues.push(features, predictions, y)
        for label, *entry in zip(y.tolist(), features.tolist(), predictions.tolist(), strict=True):
            plain[label].appendleft(entry)
        c_s, c_p, known = queues.prototypes()
        assert known.tolist() == [bool(queue) for queue in plain]
        assert c_s.isfinite().all() and c_p.isfinite().all()
        for c in known.nonzero()[:, 0]:
            kept_features, kept_predictions = map(list, zip(*plain[c], strict=True))
            assert queues.features[c, : queues.filled[c]].tolist() == kept_features
            assert_near(c_s[c], mean_of(kept_features))
            assert_near(c_p[c], mean_of(kept_predictions))


@pytest.mark.parametrize("temperature", [0.1, 0.5, 1])
def test_sharpening_is_a_normalised_power(temperature):
    p = torch.cat([torch.randn(6, 4).softmax(1), torch.tensor([[0, 1, 0, 0], [0.5, 0, 0.5, 0]])])
    assert_near(promatch.sharpen(p, temperature), [sharpened(row, temperature) for row in p.tolist()])


def test_tau_applies_after_sharpening_but_to_fixmatchs_raw_guess():
    p = torch.tensor([[0.85, 0.15], [0.3, 0.7], [0.04, 0.96], [1, 0]])
    assert promatch.confident_targets(p, 0.95, 0.5)[1].tolist() == [True, False, True, True]
    assert promatch.confident_targets(p, 1, 0.5)[1].tolist() == [False, False, False, True]
    target, mask = promatch.confident_targets(p, 0.95, 0)
    assert target.tolist() == [[1, 0], [0, 1], [0, 1], [1, 0]] and mask.tolist() == [False, False, True, True]


def test_eq_2_and_3():
    z_s, c_s, z_p, c_p = torch.randn(5, 6), torch.randn(3, 6), torch.rand(5, 3).softmax(1), torch.eye(3)
    c_p[0] = torch.tensor([0.6, 0.3, 0.1])
    assert_near(promatch.semantic_similarity(z_s, c_s), [[cosine(z, c) for c in c_s.tolist()] for z in z_s.tolist()])
    expected = [[bhattacharyya(z, c) for c in c_p.tolist()] for z in z_p.tolist()]
    assert_near(promatch.prediction_similarity(z_p, c_p), expected)


@pytest.mark.parametrize("filled", [[0, 1, 2, 3], [1, 2, 3], [2]])
def test_eq_4s_targets_come_from_filled_queues_alone(filled):
    z_s, z_p, c_s = torch.randn(200, 6), (2 * torch.randn(200, 4)).softmax(1), torch.randn(4, 6)
    c_p = (torch.rand(4, 4) + 2 * torch.eye(4)[[0, 1, 2, 0]]).softmax(1)  # class 3's prototype predicts another class
    target, mask = promatch.prototype_targets(z_s, z_p, c_s, c_p, torch.isin(torch.arange(4), torch.tensor(filled)))
    prototypes = [{c: table[c].tolist() for c in filled} for table in (c_s, c_p)]
    expected = [plain_prototype_target(s, p, *prototypes) for s, p in zip(z_s.tolist(), z_p.tolist(), strict=True)]
    assert list(zip(target.tolist(), mask.tolist(), strict=True)) == expected and mask.any()


def test_empty_queues_mask_every_image():
    prototypes = promatch.PrototypeQueues(3, 4, 6).prototypes()
    target, mask = promatch.prototype_targets(torch.randn(9, 6), torch.rand(9, 3).softmax(1), *prototypes)
    assert target.isfinite().all() and not mask.any()


@pytest.mark.parametrize("mask", [[1, 0, 0, 1, 0], [1] * 5, [0] * 5])
def test_a_masked_loss_is_a_mean_over_the_whole_batch(mask):
    logits, target = torch.randn(2, 5, 3, requires_grad=True), torch.randn(5, 3).softmax(1)
    loss = promatch.masked_cross_entropy(logits, target, torch.tensor(mask).bool())
    terms = [mask[b] * cross_entropy(target[b].tolist(), view[b]) for view in logits.tolist() for b in range(5)]
    assert_near(loss, sum(terms) / 10)
    loss.backward()
    assert logits.grad.any(2).tolist() == [mask, mask]


class Doubles(torch.nn.Linear):
    """A tiny encoder, in double precision so that the comparison can be strict."""

    def __init__(self):
        super().__init__(3, 3, dtype=torch.float64)
        self.dtype = torch.float64


@pytest.mark.parametrize(("step", "scale"), [(3, 1), (20_000, 10)], ids=["early", "late and clipped"])
def test_a_whole_step_equals_algorithm_1_in_plain_loops(step, scale):
    args = promatch.parse_args("--preset cifar10 --weak-views 3 --tau 0.7 --lambda-u 2 --lambda-pc 0.5".split())
    model = promatch.ProMatch(args, Trunk(Doubles(), None, 3, pretrained=False), torch.nn.Linear(3, 3)).double()
    for layer in (model.ema.encoder.encoder, model.ema.head):  # an EMA that is often right, and unlike the network
        layer.weight.copy_(1.5 * torch.eye(3))
    model.ema.head.bias.copy_(torch.tensor([0.6, 0, -0.6]))
    model.net.head.weight.data *= scale
    net, ema = copy.deepcopy(model.net), copy.deepcopy(model.ema)

    y = torch.tensor([0, 1, 0, 0, 2, 0, 1, 0, 0])  # class 0 overflows its queue; the others keep older entries
    x, u = (torch.eye(3)[y] + 0.1 * torch.randn(9, 3)).double(), torch.randn(20, 3).double()
    noise = 0.3 * torch.randn(3, 20, 3)
    views = Views(lambda u: u + noise.flatten(0, 1), lambda u: u.flip(1), lambda x: x + 0.05)
    queues, earlier = [deque(maxlen=4) for _ in range(3)], torch.eye(3).double().repeat(2, 1)
    model.queues.push(earlier, earlier, earlier.argmax(1))
    for row in earlier.tolist():
        queues[row.index(1)].appendleft((row, row))

    optimiser, numbers = promatch.make_optimiser(args, model.net), torch.tensor([step, 0.5])
    found = promatch.update(args, model, optimiser, views, x, y, u, torch.full((20,), -1), *numbers)

    def guess(view):
        features, logits = ema(view[None])
        return features[0].tolist(), logits[0].softmax(0).tolist()

    def entropy(target, view):
        q = net(view[None])[1][0].softmax(0)
        return -sum(target[c] * q[c].log() for c in range(3))

    for image, label in zip(x, y, strict=True):
        queues[label].appendleft(guess(image + 0.05))
    c_s, c_p = ({c: mean_of([entry[part] for entry in queues[c]]) for c in range(3)} for part in (0, 1))
    loss_x = sum(entropy(np.eye(3)[label], image + 0.05) for image, label in zip(x, y, strict=True)) / 9
    loss_u = loss_pc = 0
    for b in range(20):
        z_s, p = map(mean_of, zip(*(guess(u[b] + noise[k, b]) for k in range(3)), strict=True))
        z_p = sharpened(p, 0.5)
        target, agreed = plain_prototype_target(z_s, z_p, c_s, c_p)
        loss_u += (max(z_p) >= 0.7) * entropy(z_p, u[b].flip(0)) / 20
        loss_pc += agreed * entropy(target, u[b].flip(0)) / 20
    loss = loss_x + 2 * loss_u + 0.5 * loss_pc
    for name, expected in {"loss": loss, "loss_x": loss_x, "loss_u": loss_u, "loss_pc": loss_pc}.items():
        torch.testing.assert_close(found[name], expected)
    assert 0 < found["mask_u"] < 1 and 0 < found["mask_pc"] < 1

    loss.backward()
    norm = math.sqrt(sum(p.grad.square().sum() for p in net.parameters()))
    assert (norm > 5) == (scale > 1)
    decay = min(0.999, (1 + step) / (10 + step))
    for p, average in zip(net.parameters(), ema.parameters(), strict=True):
        gradient = p.grad * min(1, 5 / norm) + (5e-4 * p.data if p.ndim > 1 else 0)
        p.data -= 0.5 * 0.03 * (gradient + 0.9 * gradient)  # Nesterov's first step: the momentum is the gradient
        average.copy_(decay * average + (1 - decay) * p.data)
    torch.testing.assert_close(model.net.state_dict(), net.state_dict(), atol=1e-6, rtol=0)
    torch.testing.assert_close(model.ema.state_dict(), ema.state_dict(), atol=1e-6, rtol=0)
    assert model.queues.filled.tolist() == [len(queue) for queue in queues] == [4, 4, 3]
    for c, queue in enumerate(queues):
        assert_near(model.queues.features[c, : len(queue)], [features for features, _ in queue])
        assert_near(model.queues.predictions[c, : len(queue)], [p for _, p in queue])


# ---------------------------------------------------------------- presets and flags

COLUMNS = ("encoder", "optimiser", "lr", "schedule", "weight_decay", "weak_views", "batch", "unlabelled_batch")
TABLE_1 = {  # but for the rates, which are SimPLE's: the table prints 0.003 for SGD and 0.02 for AdamW
    "cifar10": ("wrn-28-2", "sgd", 0.03, "cosine", 5e-4, 7, 64, 64),
    "svhn": ("wrn-28-2", "sgd", 0.03, "cosine", 5e-4, 7, 64, 64),
    "cifar100": ("wrn-28-8", "sgd", 0.03, "cosine", 1e-3, 4, 64, 64),
    "cifar100-small": ("wrn-28-2", "adamw", 0.002, "constant", 0.04, 2, 64, 64),
    "mini-imagenet": ("resnet18", "adamw", 0.002, "constant", 0.02, 7, 16, 16),
}


@pytest.mark.parametrize("preset", TABLE_1)
def test_the_papers_presets_are_table_1(preset):
    dataset = preset.removesuffix("-small")
    args = promatch.parse_args(["--dataset", dataset, *["--preset", preset] * (dataset != preset)])
    assert tuple(getattr(args, name) for name in COLUMNS) == TABLE_1[preset]
    assert (args.tau, args.temperature, args.lambda_u, args.lambda_pc, args.ema) == (0.95, 0.5, 1, 1, 0.999)
    assert (args.steps, args.queue_length, args.weights, args.flip) == (2**20, 4, "none", dataset != "svhn")
    assert (args.image_size, args.stem) == ((84, "7x7") if dataset == "mini-imagenet" else (32, None))
    assert not (args.debias or args.balanced or args.ramp or args.freeze)


def test_the_controls_change_the_data_sets_own_row():
    fixmatch, supervised = (
        promatch.parse_args(["--dataset", "cifar100", "--preset", name]) for name in ("fixmatch", "supervised")
    )
    assert fixmatch.encoder == supervised.encoder == "wrn-28-8" and supervised.lambda_u == supervised.lambda_pc == 0
    assert (fixmatch.lambda_pc, fixmatch.guesser, fixmatch.weak_views, fixmatch.temperature) == (0, "model", 1, 0)
    assert fixmatch.unlabelled_batch == 7 * fixmatch.batch


@pytest.mark.parametrize("preset", promatch.PRESETS)
def test_every_preset_takes_a_step(preset, tmp_path):
    dataset = preset.removesuffix("-small") if preset in TABLE_1 else "cifar10"
    x, y = np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3), dtype=np.uint8), np.arange(8) % 2
    np.savez(tmp_path / f"{dataset}.npz", train_x=x[:6], train_y=y[:6], test_x=x[6:], test_y=y[6:])
    more = f"--dataset {dataset} --preset {preset} --n-labels 2 --steps 1 --batch 2 --unlabelled-batch 2 --device cpu"
    if promatch.PRESETS[preset].get("weights") == "hub":
        more += " --weights none --encoder-size 14"
    promatch.main([*more.split(), "--data-dir", str(tmp_path), "--out", str(tmp_path / "run")])
    assert last(tmp_path / "run", "step") == 1 and 0 < last(tmp_path / "run", "loss") < math.inf
    (tmp_path / "run/checkpoint.pt").unlink()  # up to 300 MB


@pytest.mark.parametrize(
    "more", ["--lambda-pc 0", "--lambda-pc 2", "--tau 0.9", "--weak-views 2", "--queue-length 1", "--augment fixed"]
)
def test_each_flag_of_table_5_changes_what_is_learnt(more, run, bars, tmp_path):
    train("promatch", bars, tmp_path, "--tau", 0.4, *more.split())
    assert not torch.equal(weights(tmp_path)["ema.head.weight"], weights(run)["ema.head.weight"])


def test_the_schedules():
    for progress in (0, 0.3, 1):
        assert promatch.schedules.lr_share("cosine", progress) == math.cos(7 * math.pi * progress / 16)
        assert promatch.schedules.lr_share("constant", progress) == 1
    assert [promatch.schedules.lr_share("linear", p) for p in (0, 0.05, 0.525, 1)] == pytest.approx([0.1, 1, 0.5, 0])


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("--n-labels 151", "more than the 150"),
        ("--n-labels 2", "fewer than the 3 classes"),
        ("--n-val 139", "--n-val 139"),
        ("--lr -0.1", "--lr"),
        ("--tau 1.5", "--tau"),
        ("--lambda-pc nan", "--lambda-pc"),
        ("--steps 0", "--steps"),
        ("--encoder wrn-27-2", "depth"),
        ("--preset supervised --batch 1", "--batch"),  # BatchNorm cannot normalise one value
    ],
)
def test_an_impossible_setting_gets_one_line_and_no_folder(more, cause, bars, tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        train("promatch", bars, tmp_path / "run", *more.split())
    (line,) = (capsys.readouterr().err if stop.value.code == 2 else stop.value.code).splitlines()
    assert line.startswith("error: ") and cause in line and not (tmp_path / "run").exists()


# ---------------------------------------------------------------- the labels


def test_the_split_is_even_follows_the_seed_and_is_stored(run, bars):
    data = image_data.load(str(bars))
    split, again, other = (label_split.draw(data, 12, 0, seed) for seed in (0, 0, 1))
    assert data.all.y[split.labelled].bincount().tolist() == [4, 4, 4]
    assert split.labelled.tolist() == again.labelled.tolist()
    assert set(split.labelled.tolist()) != set(other.labelled.tolist())
    roles = [row["role"] for row in rows(run / "split.csv")]
    assert roles == ["test" if i >= 150 else "labelled" if i in split.labelled else "unlabelled" for i in range(180)]


@pytest.mark.parametrize("name", ["split.csv", ""])
def test_split_gives_a_run_another_runs_images(name, bars, tmp_path):
    first = train("promatch", bars, tmp_path / "first", "--n-val", 9, "--steps", 1)
    second = train("promatch", bars, tmp_path / "second", "--seed", 5, "--steps", 1, "--split", first / name)
    assert rows(second / "split.csv") == rows(first / "split.csv")
    assert json.loads((second / "config.json").read_text()).items() >= {"n_labels": 12, "n_val": 9}.items()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a split.csv"),
        ("image,label\ntrain/0,a\n", "not a split.csv"),
        ("image,role\ntrain/0,teacher\n", "has the role 'teacher'"),
        ("image,role\ntrain/0,labelled\ntest/1,labelled\n", "names 'test/1'"),
        ("image,role\ntrain/0,labelled\ntrain/3,labelled\n", "two classes or more"),
    ],
)
def test_a_split_that_does_not_fit_gets_one_line_and_no_folder(text, cause, bars, tmp_path):
    (tmp_path / "split.csv").write_text(text)
    with pytest.raises(SystemExit, match=f"^error: .*{cause}.*$"):
        train("promatch", bars, tmp_path / "run", "--split", tmp_path / "split.csv")
    assert not (tmp_path / "run").exists()


def test_a_small_class_gives_what_it_has_and_keeps_its_only_label(tmp_path):
    y = np.repeat([0, 1, 2, -1], [40, 20, 1, 9])
    np.savez(tmp_path / "uneven.npz", train_x=np.eye(70, dtype="f4"), train_y=y)
    data = image_data.load(str(tmp_path / "uneven.npz"))
    split = label_split.draw(data, 11, 12, 0)
    assert Counter(y[split.labelled]) == {0: 5, 1: 5, 2: 1} and Counter(y[split.val]) == {0: 8, 1: 4}
    assert sorted(torch.cat([split.labelled, split.val, split.unlabelled]).tolist()) == list(range(70))
    assert split.test.tolist() == [i for i in split.unlabelled.tolist() if y[i] >= 0]
    assert Counter(y[label_split.even_out(split.labelled, data.all.y)]) == {0: 5, 1: 5, 2: 5}


@pytest.mark.parametrize(
    "more", ["--tau 0.4", "--preset fast --tau 0.4", "--preset fixmatch --tau 0.3", "--preset frozen --weights none"]
)
def test_scrambling_every_label_but_the_drawn_ones_leaves_the_weights(more, bars, tmp_path, monkeypatch):
    split = label_split.draw(image_data.load(str(bars)), 12, 9, 0)
    monkeypatch.setattr(label_split, "draw", lambda *_: split)
    arrays = dict(np.load(bars))
    y = np.random.default_rng(0).integers(3, size=180)
    y[split.labelled] = arrays["train_y"][split.labelled]
    np.savez(tmp_path / "scrambled.npz", **arrays | {"train_y": y[:150], "test_y": y[150:]})
    true = train("promatch", bars, tmp_path / "true", *more.split())
    scrambled = train("promatch", tmp_path / "scrambled.npz", tmp_path / "scrambled", *more.split())
    assert_same_weights(true, scrambled)
    assert answers(true / "predictions.csv") == answers(scrambled / "predictions.csv") and last(true, "mask_u") > 0


@pytest.mark.parametrize("preset", ["digits", "fast"])
def test_validation_images_are_scored_and_neither_they_nor_test_images_are_trained_on(preset, bars, tmp_path):
    more = "--n-val", 30, "--preset", preset
    run = train("promatch", bars, tmp_path / "run", *more)
    val = [i for i, row in enumerate(rows(run / "split.csv")) if row["role"] == "val"]
    arrays, table = dict(np.load(bars)), rows(run / "predictions.csv")
    assert Counter(arrays["train_y"][val]) == {0: 10, 1: 10, 2: 10}
    hits = [table[i]["label"].lstrip("'") == arrays["classes"][arrays["train_y"][i]] for i in val]
    assert last(run, "val_acc") == pytest.approx(np.mean(hits), abs=1e-5)
    arrays["train_x"][val] = 0
    arrays["test_x"] //= 2
    np.savez(tmp_path / "blanked.npz", **arrays)
    assert_same_weights(run, train("promatch", tmp_path / "blanked.npz", tmp_path / "blanked", *more))


# ---------------------------------------------------------------- what a run writes


def test_metrics_has_a_row_for_each_evaluation(bars, tmp_path):
    more = "--preset cifar10 --steps 10 --tau 0 --lambda-u 2 --lambda-pc 0.5"
    table = rows(train("promatch", bars, tmp_path, *more.split()) / "metrics.csv")
    assert " ".join(table[0]) == (
        "step seconds loss loss_x loss_u loss_pc mask_u pseudo_error_u mask_pc pseudo_error_pc "
        "test_acc test_top5 val_acc val_top5 lr images_per_second"
    )
    assert [row["step"] for row in table] == ["4", "8", "10"]
    for row in ({name: float(cell) for name, cell in row.items() if cell} for row in table):
        assert row["loss"] == pytest.approx(row["loss_x"] + 2 * row["loss_u"] + 0.5 * row["loss_pc"], rel=1e-4)
        assert row["lr"] == pytest.approx(0.03 * math.cos(7 * math.pi * (row["step"] - 1) / 160), rel=1e-4)
        assert row["mask_u"] == row["test_top5"] == 1 and 0 <= row["mask_pc"] <= 1 and "val_acc" not in row
    assert json.loads((tmp_path / "config.json").read_text())["lambda_pc"] == 0.5


def test_a_run_that_accepts_no_guess_has_no_error_rate(bars, tmp_path):
    row = rows(train("promatch", bars, tmp_path, "--tau", 1, "--steps", 2) / "metrics.csv")[-1]
    assert float(row["mask_u"]) == float(row["loss_u"]) == 0 and row["pseudo_error_u"] == ""


def test_pseudo_label_errors_count_accepted_guesses_with_a_hidden_label(bars, tmp_path, monkeypatch):
    guesses = torch.eye(3)[[0, 1, 2, 2]], torch.tensor([True, True, True, False])
    monkeypatch.setattr(promatch, "confident_targets", lambda *_: guesses)
    update, (x, y, u, _, *numbers) = first_step("promatch", bars, tmp_path, "--unlabelled-batch", 4)
    found = update(x, y, u, torch.tensor([0, 2, -1, 0]), *numbers)
    assert [found[name] for name in ("mask_u", "checked_u", "wrong_u")] == [0.75, 0.5, 0.25]


@pytest.mark.parametrize(("steps", "scored"), [(10, ["10"]), (40, ["15", "30", "40"])])
def test_a_short_trial_trains_on_as_many_images_as_it_scores(steps, scored, bars, tmp_path):
    x, y = np.load(bars)["train_x"], np.load(bars)["train_y"]
    np.savez(tmp_path / "data.npz", train_x=x[:30], train_y=y[:30], test_x=x[30:], test_y=y[30:])
    more = f"--encoder cnn-6-4 --n-labels 6 --steps {steps} --batch 4 --unlabelled-batch 4 --device cpu"
    promatch.main(["--dataset", str(tmp_path / "data.npz"), "--out", str(tmp_path / "run"), *more.split()])
    assert [row["step"] for row in rows(tmp_path / "run/metrics.csv")] == scored


def test_it_learns_and_reports_the_last_model_not_the_best(bars, tmp_path, monkeypatch, capsys):
    accuracy, earlier = monitors.accuracy, iter([2.0])
    monkeypatch.setattr(monitors, "accuracy", lambda *args, **kwargs: next(earlier, None) or accuracy(*args, **kwargs))
    train("promatch", bars, tmp_path, "--steps", 60, "--eval-every", 30, "--preset", "cifar10", "--weak-views", 1)
    assert [float(row["test_acc"]) > 1 for row in rows(tmp_path / "metrics.csv")] == [True, False]
    assert last(tmp_path, "test_acc") > 0.8
    assert f"Accuracy {last(tmp_path, 'test_acc'):.1%} on 30 test images" in capsys.readouterr().out


def test_classes_csv_equals_scikit_learns_scores_of_the_predictions(run, bars):
    data = image_data.load(str(bars))
    # The class "=box" is written with a quote before it, so that no spreadsheet runs it.
    guess = [data.classes.index(row["label"].lstrip("'")) for row in rows(run / "predictions.csv")[150:]]
    table = rows(run / "classes.csv")
    assert [row["class"].lstrip("'") for row in table] == data.classes
    found = [[float(row[name]) for row in table] for name in ("precision", "recall", "f1", "support")]
    np.testing.assert_allclose(found, precision_recall_fscore_support(data.test.y, guess, zero_division=0), atol=1e-4)
    assert last(run, "test_acc") == pytest.approx(np.mean(data.test.y.numpy() == guess), abs=1e-5)
