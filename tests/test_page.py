import json
import os
import re
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from browser import COLOURS, chromium, save, type_label, visit, write_photos
from PIL import Image
from runs import rows

import promatch
from fewlabels.answers import page
from fewlabels.reading.sources import load

NAMES = [f"{i:02}.png" for i in range(12)] + ["test/a.png", "test/b.png"]
OLD = {"00.png": "red", "01.png": "green", "02.png": "green", "test/a.png": "red"}
MIDDLE_PIXEL = "c => [...c.getContext('2d').getImageData(c.width / 2, c.height / 2, 1, 1).data].slice(0, 3)"


@pytest.fixture(scope="module")
def profile():
    with chromium() as opened:
        yield opened


@pytest.fixture
def data(tmp_path):
    write_photos(tmp_path / "photos", NAMES)
    (tmp_path / "old.csv").write_text("image,label\n" + "".join(f"{name},{label}\n" for name, label in OLD.items()))
    return load(str(tmp_path / "photos"), labels=tmp_path / "old.csv")


def write(folder, data, to_label=(), classes=(), **columns):
    folder.mkdir()
    columns |= {"image": data.all.names}
    page.write(folder, data, columns, classes=classes, next_command="train <again>", to_label=to_label)
    return folder


@pytest.fixture
def classified(data, tmp_path):
    n = len(NAMES)
    scores = {"confidence": torch.linspace(0.99, 0.34, n), "novelty": torch.arange(n).roll(5) / 10}
    labels = {"label": (list(COLOURS) * n)[:n], "runner_up": (list(COLOURS) * n)[1 : n + 1]}
    return write(tmp_path / "run", data, [7, 4, 9], list(COLOURS), suspect=torch.arange(n) == 2, **scores, **labels)


def shown(tab):
    """The tiles' names, in reading order."""
    places = tab.eval_on_selector_all(".tile", "tiles => tiles.map(t => [t.offsetTop, t.offsetLeft, t.title])")
    return [name for _, _, name in sorted(places)]


def tile(tab, name):
    return tab.get_by_title(name, exact=True)


def saved(tab, folder):
    return {row["image"]: row["label"] for row in rows(save(tab, folder))}


def press(tab, *keys):
    for key in keys:
        tab.keyboard.press(key)


def test_each_view_has_its_order_and_a_picture_opens_large(profile, classified):
    tab = visit(profile, classified)
    assert shown(tab) == ["07.png", "04.png", "09.png"]
    for view, first in (("Least sure", ["test/b.png", "test/a.png"]), ("Most novel", ["04.png", "03.png"])):
        tab.get_by_role("button", name=view, exact=True).click()
        assert shown(tab)[:2] == first
    tab.get_by_role("button", name="Classes").click()
    assert shown(tab)[:5] == ["00.png", "03.png", "06.png", "09.png", "test/a.png"]
    tab.fill("#search", "TEST/")
    assert shown(tab) == ["test/a.png", "test/b.png"]
    tab.fill("#search", "")
    tab.get_by_role("button", name="Suspect").click()
    assert shown(tab) == ["02.png"]
    tile(tab, "02.png").dblclick()
    assert tab.locator("#large img").evaluate("image => image.naturalWidth") == 32  # the file itself
    about = " ".join(tab.inner_text("#about").split())
    assert about.startswith("02.png Your label green Answer blue Confidence 89% Runner-up red")


def test_keys_and_clicks_label_and_save_keeps_the_old_labels(profile, classified, tmp_path):
    tab = visit(profile, classified)
    press(tab, "3", "g", "r", "Enter")  # each label moves on to the next image
    type_label(tab, "violet")
    tab.get_by_role("button", name="Least sure", exact=True).click()
    tile(tab, "11.png").click()
    tile(tab, "10.png").click(modifiers=["Shift"])
    tile(tab, "05.png").click(modifiers=["Control"])
    tab.locator("#classes").get_by_title("red", exact=True).click()
    tile(tab, "01.png").click()
    press(tab, "Delete")
    new = {"07.png": "blue", "04.png": "green", "09.png": "violet", "11.png": "red", "10.png": "red", "05.png": "red"}
    assert saved(tab, tmp_path) == {name: label for name, label in (OLD | new).items() if name != "01.png"}
    assert tab.text_content("#command") == "train <again>"


def test_accepting_answers_passes_over_held_out_images(profile, classified, tmp_path):
    tab = visit(profile, classified, "least-sure")
    press(tab, "Control+a", "Enter")
    assert saved(tab, tmp_path) == dict(zip(NAMES[:12], list(COLOURS) * 4, strict=True)) | {"test/a.png": "red"}


def test_renaming_merges_and_can_be_undone(profile, classified, tmp_path):
    tab = visit(profile, classified)
    tab.get_by_role("button", name="Rename red").click()
    tab.keyboard.insert_text("green")
    press(tab, "Enter")
    assert saved(tab, tmp_path) == dict.fromkeys(OLD, "green")
    press(tab, "Control+z")
    assert saved(tab, tmp_path) == OLD
    tab.click("#redo")
    assert tab.locator("#classes .class span").all_inner_texts() == ["green", "blue"]


def test_work_survives_a_reload_and_stays_with_its_page(profile, classified, data, tmp_path):
    tab, twin = visit(profile, classified), visit(profile, classified)
    press(tab, "1", "3")
    twin.get_by_text("6 of 14 images labelled").wait_for()
    tab.reload()
    assert saved(tab, tmp_path) == OLD | {"07.png": "red", "04.png": "blue"}
    tab.click("#undo")
    assert saved(tab, tmp_path) == OLD | {"07.png": "red"}
    shutil.rmtree(classified)
    assert saved(visit(profile, write(classified, data)), tmp_path) == OLD  # another run, at the same address


def test_a_browser_that_cannot_store_says_so(profile, classified, tmp_path):
    tab = visit(profile, classified)
    tab.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full') } }")
    press(tab, "1")
    assert "cannot keep your work" in tab.inner_text("#notice")
    assert saved(tab, tmp_path) == OLD | {"07.png": "red"}


def test_naming_a_cluster_labels_it_but_for_strays_and_held_out_images(profile, data, tmp_path):
    cluster = torch.arange(len(NAMES)) % 3
    tab = visit(profile, write(tmp_path / "run", data, cluster=cluster, confidence=torch.ones(len(NAMES))))
    tab.get_by_label("Name of cluster 1").fill("leaf")
    press(tab, "Enter")
    tile(tab, "05.png").click()
    tab.select_option("#move", "1")
    tile(tab, "07.png").click()
    tab.click("#unlabel")
    tile(tab, "10.png").click()
    type_label(tab, "red")
    assert saved(tab, tmp_path) == OLD | {"04.png": "leaf", "05.png": "leaf", "10.png": "red"}
    tab.click("#save")
    with tab.expect_download() as download:
        tab.click("#save-names")
    assert [row["label"] for row in rows(download.value.path())] == ["", "leaf", ""]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such file names")
def test_awkward_names_stay_text_and_find_their_images_again(profile, tmp_path):
    names = ["<img src=x onerror=x()>.png", "=1+1.png", 'a,"b";c.png', "50% #1?.png", "caf\udce9.png", "$table 猫.png"]
    labels = ["</script><b>x", "=SUM(A1)", "__proto__", 'a,"b"', "'-1", "<!--"]
    photos = tmp_path / "my #photos"
    write_photos(photos, names)
    data = load(str(photos))
    tab = visit(profile, write(tmp_path / "run", data, range(len(names)), labels[:1]))
    tab.wait_for_function(f"document.querySelectorAll('.tile img').length == {len(names)}")
    for label in labels:
        type_label(tab, label)
    assert tab.locator("#classes .class span").all_text_contents() == labels
    path = save(tab, tmp_path)
    assert not [cell for row in rows(path) for cell in row.values() if cell.startswith(("=", "-"))]
    again = load(str(photos), labels=path)
    assert [again.classes[y] for y in again.all.y] == labels


def test_the_page_finds_its_images_when_it_moves_and_has_thumbnails_without_them(profile, classified, tmp_path):
    moved = tmp_path / "deeper" / "run"
    shutil.copytree(classified, moved)
    visit(profile, moved).wait_for_selector(".tile img")
    shutil.move(tmp_path / "photos", tmp_path / "deeper")
    visit(profile, moved).wait_for_selector(".tile img")
    shutil.rmtree(tmp_path / "deeper" / "photos")
    tab = visit(profile, moved)
    for name, colour in (("07.png", "green"), ("09.png", "red")):
        assert tile(tab, name).locator("canvas").evaluate(MIDDLE_PIXEL) == pytest.approx(COLOURS[colour], abs=60)


def test_nothing_overflows_a_narrow_window(profile, classified):
    tab = visit(profile, classified, "classes")
    tab.set_viewport_size({"width": 340, "height": 700})
    tile(tab, "00.png").click()
    edges = tab.eval_on_selector_all("button, input, .tile", "all => all.map(e => e.getBoundingClientRect().right)")
    assert max(edges) <= 340


def test_a_page_of_100_000_images_is_small_and_shows_the_last(profile, tmp_path):
    n = 100_000
    np.savez(tmp_path / "noise.npz", train_x=np.random.default_rng(0).integers(0, 256, (n, 12, 12), dtype=np.uint8))
    data = load(str(tmp_path / "noise.npz"))
    data = replace(data, all=replace(data.all, names=[f"a/rather/long/path/to/image-{i:06}.tif" for i in range(n)]))
    folder = write(tmp_path / "run", data, label=["a", "b"] * (n // 2), confidence=torch.rand(n), novelty=torch.rand(n))
    assert (folder / "review.html").stat().st_size < 20e6
    assert (folder / "review-pictures" / ".fewlabels").exists()
    thumbnails = json.loads(re.search('id="thumbnails">(.*?)</', (folder / "review.html").read_text("utf-8"))[1])
    assert sorted(thumbnails["order"]) == list(range(n))
    tab = visit(profile, folder, "least-sure")
    assert len(shown(tab)) < 100
    press(tab, "Control+a", "Enter")
    tab.reload()
    assert tab.inner_text("#progress") == "100,000 of 100,000 images labelled"
    tab.fill("#search", data.all.names[thumbnails["order"][-1]])
    tab.wait_for_selector(".tile canvas")


def test_images_that_a_label_file_held_out_stay_held_out(profile, tmp_path):
    write_photos(tmp_path / "photos", NAMES[:5])
    lines = ["image,label,split", "00.png,red,train", "01.png,red,test", "02.png,,test"]
    (tmp_path / "old.csv").write_text("\n".join(lines))
    tab = visit(profile, write(tmp_path / "run", load(str(tmp_path / "photos"), labels=tmp_path / "old.csv"), [1]))
    type_label(tab, "green")
    again = load(str(tmp_path / "photos"), labels=save(tab, tmp_path))
    assert again.test.names == ["01.png", "02.png"] and again.all.y.tolist() == [1, 0, -1, 1, -1]


def test_a_12_bit_image_is_shown_as_the_model_saw_it(profile, tmp_path):
    (tmp_path / "scans").mkdir()
    for value in (2000, 4000):
        Image.fromarray(np.full((16, 16), value, np.uint16)).save(tmp_path / "scans" / f"{value}.png")
    tab = visit(profile, write(tmp_path / "run", load(str(tmp_path / "scans"))))
    tile(tab, "4000.png").dblclick()
    assert tab.locator("#large canvas").evaluate(MIDDLE_PIXEL) == pytest.approx([249] * 3, abs=4)
    assert not tab.locator("img").count()


def test_an_existing_page_is_kept(data, classified):
    (classified / "review.html").write_text("mine")
    page.write(classified, data, {}, classes=[], next_command="")
    assert (classified / "review.html").read_text() == "mine"


def test_the_next_command_reads_the_same_data_with_the_same_encoder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "it's $mine", NAMES[:3])
    flags = ["--dataset", "it's $mine", "--encoder", "resnet18", "--no-freeze", "--steps", "5", "--out", "run"]
    words = shlex.split(page.next_command(promatch.parse_args(flags)))
    assert words[:5] == ["python", "-m", "promatch", "--dataset", str(tmp_path / "it's $mine")]
    assert words[5:] == ["--labels", "labels.csv", "--encoder", "resnet18", "--no-freeze"]
