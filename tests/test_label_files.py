import csv
import io
import json
import random
import unicodedata
from pathlib import Path

import pytest

from fewlabels.csv_files import write_csv
from fewlabels.messages import BadInput
from fewlabels.reading import checks, datasets, label_files
from fewlabels.reading.label_columns import Columns
from fewlabels.reading.label_files import read_labels
from fewlabels.reading.listing import Listing

NUMBERED = [f"{i}.jpg" for i in range(40)]
NAMES = ["a/1.jpg", "a/café.jpg", "b/3.PNG", "a/same.jpg", "b/same.jpg", "image.jpg"]


def labels_of(tmp_path, text, names=NAMES):
    path = tmp_path / "labels.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_labels(path, names, "photos")


@pytest.mark.parametrize(
    "text",
    [
        "image,label\na/1.jpg,cat\na/café.jpg,dog\n",
        "a/1.jpg,cat\na/café.jpg,dog",
        "\ufeffImage;Label\r\na/1.jpg;cat\r\na/café.jpg;dog\r\n",
        "file\tspecies\ra/1.jpg\tcat\ra/café.jpg\tdog\r",
        "My labels, May\n\n;\nimage;label\na/1.jpg;cat\n;\n\na/café.jpg;dog\n\nChecked twice\n",
        "My labels\na/1.jpg,cat\na/café.jpg,dog\n",
        "sep=;\nimage;confidence;label\na/1.jpg;0,5;cat\na/café.jpg;0,25;dog\n",
        ' a\\1.jpg , cat\xa0\n"./a/café.jpg" , "dog" \n',
        "a/1.jpg,cat,,\nb/3.PNG,,,\na/café.jpg,dog,,\na/same.jpg\n",
        unicodedata.normalize("NFD", "a/1.jpg,cat\na/café.jpg,dog\n"),
        "1.JPG,cat\ncafé.jpg,dog\n",
        "id,class\n1,cat\ncafé,dog\n",
        "C:\\Users\\me\\photos\\a\\1.jpg,cat\nphotos/a/café.jpg,dog\n",
        "cat,a/1.jpg\ndog,a/café.jpg\n",
        ",image,label\n3,1.jpg,cat\n1,café.jpg,dog\n",
        "image,cluster,confidence,novelty\na/1.jpg,cat,0.9,1\na/café.jpg,dog,0.8,2\n",
        "image,label\na/1.jpg,cat\nimage,label\na/1.jpg,cat\na/1.jpg,\na/café.jpg,dog\n",
    ],
)
def test_label_files_as_people_save_them(tmp_path, text):
    assert labels_of(tmp_path, text) == {0: "cat", 1: "dog"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a/1.jpg,cat\na/9.jpg,dog\n", "no image is named 'a/9.jpg'"),
        ("a/9.jpg,dog\na/1.jpg,cat\n", "no image is named 'a/9.jpg'"),
        ("9,cat\n1,cat\n", "no image is named '9'"),
        ("id,label\n9,dog\n1,cat\n", "no image is named '9'"),
        ("a/1.jpg,cat\nelsewhere/image.jpg,dog\n", "no image is named 'elsewhere/image.jpg'"),
        ("a/1.jpg,cat\n,dog\n", "blank, beside dog"),
        ("same.jpg,cat\n", "'same.jpg' could be 'a/same.jpg', 'b/same.jpg'"),
        ("a/1.jpg,cat\n1.jpg,dog\n", "'1.jpg' has two labels, 'cat' and 'dog'"),
        ("a/1.jpg,cat,black\n", "could each be the labels"),
        ("image,label,label\na/1.jpg,cat,dog\n", "could each be the labels"),
        ("image,label\na/1.jpg,cat, black\n", "more cells than headings for 'a/1.jpg'"),
        ('image,label,note\na/1.jpg,cat,"big\nb/3.PNG,dog,\n', "before 'big' is never closed"),
        ('a/1.jpg,"cat\nb/3.PNG,dog"\n', "several lines"),
        ("a/1.jpg\nb/3.PNG\n", "names but no labels"),
        ("x.jpg,cat\n", "names none of the images: it holds 'x.jpg'"),
        ("", "names none of the images"),
        ("a/café.jpg,dog".encode("cp1252"), "CSV UTF-8"),
        ("a/1.jpg,cat".encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_unclear_label_files_are_refused_by_cause(tmp_path, text, message):
    with pytest.raises(BadInput, match=message) as error:
        labels_of(tmp_path, text)
    assert "\n" not in str(error.value)


def test_a_numeric_label_is_not_taken_for_a_row_number(tmp_path):
    names = [f"train/{i}" for i in range(10)]
    assert labels_of(tmp_path, "3,train/0\n4,train/1\n", names) == {0: "3", 1: "4"}


@pytest.mark.parametrize(("one", "other"), [("Cat", "cat"), ("1", "1.0"), ("cat", "cat.")])
def test_labels_that_look_alike_get_a_warning(tmp_path, capsys, one, other):
    listing = relabelled(tmp_path, NAMES[:2], a=f"a/1.jpg,{one}\ncafé.jpg,{other}\n")
    assert listing.labels == [one, other]
    checks.check_classes(listing, False, "photos")
    assert f"{one!r} and {other!r} count as two classes" in capsys.readouterr().err


def test_our_predictions_are_a_label_file_whatever_the_names(tmp_path):
    names = ["=sum.jpg", "caf\udce9.jpg", "a;b,c.jpg", " space.jpg", "é.jpg", "e\u0301.jpg", "back\\slash.jpg"]
    rows = [(name, f"-{i}x", 0.5) for i, name in enumerate(names)]
    write_csv(tmp_path / "p.csv", ["image", "label", "confidence"], rows)
    assert read_labels(tmp_path / "p.csv", names) == {i: f"-{i}x" for i in range(len(names))}


def relabelled(folder, names, own=None, **files):
    for name, text in files.items():
        (folder / f"{name}.csv").write_text(text, "utf-8")
    listing = Listing(names, [False] * len(names), own or [""] * len(names))
    return datasets.relabelled(listing, [folder / f"{name}.csv" for name in files], "photos", Columns())


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (",id,label", "{n},{i},{kind}"),
        ("Unnamed: 0,id,kind", "{n},{i}.0,{kind}"),
        ("Unnamed: 0.1,...1,X,id,label", "{n},{m},{m},{i},{kind}"),
        ("patient_id,image_id,label", "{n},{i},{kind}"),
        ("id,file,label", "{n},{i}.jpg,{kind}"),
        ("", "{n},{i}.jpg,{kind},"),
        (",path,label", "{n},/data/input/flowers/images/{i}.jpg,{kind}"),
        ("id,url,label", "{n},https://example.org/a/{i}.jpg?size=2,{kind}"),
        ("image_name,batch,target", "{i},b7,{kind}"),
        ("image_id,image_width,class_id,class_name", "{i},{n},{odd},{kind}"),
        ("image,daisy,rose", "{i}.jpg,{even},{odd}"),
        ("id,daisy,rose", "{i},{even}.0,{odd}.0"),
        (",image,label_daisy,label_rose", "{n},{i}.jpg,{Even},{Odd}"),
        ("image,patient_id,daisy,rose,tulip,note", "{i}.jpg,p{odd},{even},{odd},,seen {n}"),
        ("id,daisy,rose", "{i:.18e},{even:.18e},{odd:.18e}"),
        (",label", "{i},{kind}"),
        (",0,1", "{n},{i}.jpg,{kind}"),
        ("0,1", "{i}.jpg,{kind}"),
        ("Bild;Art", "{i};{kind}"),
        ('"","image","label"', '"{m}","{i}.jpg","{kind}"'),
        ('"image" "label"', '"{m}" "{i}.jpg" "{kind}"'),
        ("", "{i}.jpg {kind}"),
        ("annotation_id,annotator,choice,id,image,lead_time", "{m},1,{kind},{m},/data/upload/3/0a1b2c3d-{i}.jpg,2.{n}"),
        ("id,image,choice", "{m},/data/local-files/?d=my%20photos/{i}.jpg,{kind}"),
        ("image,label,confidence,novelty,runner_up,given,suspect", "{i}.jpg,{kind},0.9,1.{n},tulip,,0"),
    ],
)
def test_what_other_programs_write_for_numbered_images(tmp_path, header, row):
    chosen = random.Random(0).sample(range(40), 12)
    truth = {i: ("daisy", "rose")[i % 2] for i in chosen}
    rows = [
        row.format(n=n, m=n + 1, i=i, kind=truth[i], even=1 - i % 2, odd=i % 2, Even=i % 2 == 0, Odd=i % 2 == 1)
        for n, i in enumerate(chosen)
    ]
    assert labels_of(tmp_path, "\n".join([header, *rows]), NUMBERED) == truth


@pytest.mark.parametrize(
    ("text", "message", "columns"),
    [
        ("patient,scan,label\n0,7,a\n1,3,b", "'patient', 'scan' could each .*--image-column", Columns("scan")),
        ("0,7,a\n1,3,b", "'column 1', 'column 2' could each", Columns("2", "3")),
        ("before,after,label\n0.jpg,7.jpg,a\n1.jpg,3.jpg,b", "'before', 'after'", Columns("After")),
        ("image,kind,site\n7,a,x\n3,b,x", "'kind', 'site' could each .*--label-column", Columns(label="kind")),
        ("image,class,target\n7,a,x\n3,b,x", "'class', 'target'", Columns(label="2")),
        ("image,a,b,site\n7,1,0,z\n3,0,1,z", "'a', 'b', 'site'", Columns(label="a,b")),
    ],
)
def test_two_readings_are_both_named_and_a_flag_chooses(tmp_path, text, message, columns):
    with pytest.raises(BadInput, match=message):
        labels_of(tmp_path, text, NUMBERED)
    assert read_labels(tmp_path / "labels.csv", NUMBERED, columns=columns) == {7: "a", 3: "b"}
    with pytest.raises(BadInput, match="--label-column colour must be one heading"):
        read_labels(tmp_path / "labels.csv", NUMBERED, columns=Columns(label="colour"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",file,label\n0,x.jpg,a\n1,y.jpg,b", "names none of the images: it holds 'x.jpg'"),
        ("id,file,label\n0,x.jpg,a\n1,y.jpg,b", "names none of the images: it holds 'x.jpg'"),
        (",code,label\n0,107,a\n1,103,b", "names none of the images"),
        ("id,name,label\n0,IMG_7,a\n1,IMG_3,b", "'id', 'name' could each"),
        ('"","label"\n"1","a"\n"2","b"', "numbers its rows from 1"),
        ("image,a,b\n1.jpg,1,1\n2.jpg,0,1", "'1.jpg' has 2 labels"),
        ('image,choice\n1.jpg,"{""choices"": [""a"", ""b""]}"', "an image has one class"),
    ],
)
def test_a_counter_never_stands_in_and_an_image_has_one_class(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        labels_of(tmp_path, text, NUMBERED)


def test_a_path_into_another_split_is_not_our_image(tmp_path):
    with pytest.raises(BadInput, match="names none"):
        labels_of(tmp_path, "/input/test/1.jpg,a\n", ["train/1.jpg", "train/2.jpg"])


def test_ids_that_both_splits_have_belong_to_the_split_that_the_file_is_named_after(tmp_path):
    listing = relabelled(tmp_path, ["train/001.jpg", "test/001.jpg"], train="id,label\n1,a\n")
    assert listing.labels == ["a", ""]


@pytest.mark.parametrize("blank", ["nan", "NaN", "NA", "-1", "'-1", "-1.0", "<NA>", "#N/A", ""])
def test_ways_to_say_no_label(tmp_path, blank):
    assert labels_of(tmp_path, f"image,label\n0.jpg,{blank}\n1.jpg,1.0\n2.jpg,0.0\n", NUMBERED) == {1: "1", 2: "0"}


def test_a_class_of_the_data_set_is_never_taken_for_no_label(tmp_path):
    assert relabelled(tmp_path, ["NA/1.jpg", "2.jpg"], ["NA", ""], a="2.jpg,NA\n1.jpg,nan").labels == ["", "NA"]


def test_several_files_all_count_and_a_conflict_is_named(tmp_path):
    first = "image,label\n0.jpg,a\n1.jpg,\n"
    assert relabelled(tmp_path, NUMBERED[:3], one=first, two="1.jpg,b\n0.jpg,a\n").labels == ["a", "b", ""]
    with pytest.raises(BadInput, match=r"'0\.jpg' has two labels, 'a' in .*one\.csv and 'b' in .*two\.csv"):
        relabelled(tmp_path, NUMBERED, one=first, two="0.jpg,b\n")


def test_a_split_column_holds_images_out(tmp_path):
    listing = relabelled(tmp_path, NUMBERED[:3], a="file,kind,split\n0.jpg,a,train\n1.jpg,b,Test\n2.jpg,b,valid\n")
    assert (listing.labels, listing.held_out) == (["a", "b", "b"], [False, True, True])


def test_named_clusters_label_their_images(tmp_path):
    write_csv(
        tmp_path / "assignments.csv", ["image", "cluster", "confidence"], [[f"{i}.jpg", i % 3, 1] for i in range(5)]
    )
    listing = relabelled(tmp_path, NUMBERED[:5], **{"cluster-names": "cluster,label\n0,cat\n1,\n2,cat\n"})
    assert listing.labels == ["cat", "", "cat", "cat", ""] and listing.labels_are_answers
    assert relabelled(tmp_path, NUMBERED[:5], b="label;cluster\ndog;1.0\n").labels == ["", "dog", "", "", "dog"]
    (tmp_path / "assignments.csv").unlink()
    with pytest.raises(BadInput, match="must lie beside"):
        read_labels(tmp_path / "cluster-names.csv", NUMBERED)


@pytest.mark.parametrize(
    ("name", "header", "expected"),
    [
        ("predictions", "image,label,confidence", True),
        ("renamed", "image,cluster,confidence,novelty", True),
        ("mine", "image,label,confidence", False),
        ("to-label", "image,label", False),
    ],
)
def test_our_own_answers_are_known(tmp_path, name, header, expected):
    assert relabelled(tmp_path, NUMBERED, **{name: f"{header}\n1.jpg,3\n"}).labels_are_answers is expected


def task(image, *choices):
    results = [{"result": [{"value": {"choices": [choice]}}]} for choice in choices]
    return {"id": 3, "data": {"image": f"/data/upload/1/0a1b2c3d-{image}"}, "annotations": results}


@pytest.mark.parametrize(
    "content",
    [
        [task("my_cat.jpg", "cat", "cat"), task("2.jpg"), task("1.jpg", "dog")],
        [{"id": 1, "image": "my cat.jpg", "choice": "cat"}, {"id": 2, "image": "1.jpg", "choice": ["dog"]}],
        {"file": {"0": "my cat.jpg", "1": "1.jpg"}, "label": {"0": "cat", "1": "dog"}},
        {"my cat.jpg": "cat", "1.jpg": "dog", "2.jpg": None},
    ],
)
def test_json(tmp_path, content):
    (tmp_path / "a.json").write_text(json.dumps(content))
    assert read_labels(tmp_path / "a.json", ["x/my cat.jpg", "1.jpg", "2.jpg"]) == {0: "cat", 1: "dog"}


@pytest.mark.parametrize(
    ("text", "message"), [("[1", "not valid JSON"), ("[1]", "must be a list like"), ("[]", "none")]
)
def test_other_json_is_refused(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(BadInput, match=message):
        read_labels(tmp_path / "a.json", NUMBERED)


def test_a_huge_file_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(label_files, "MAX_BYTES", 10)
    with pytest.raises(BadInput, match="the limit"):
        labels_of(tmp_path, b"\xff" * 11)


def random_table(rng):
    """The images' names, the truth, a table that says it in some spelling, and whether it has a plain header."""
    pattern = rng.choice(["{}.jpg", "{:03}.png", "sub/{}.jpg", "IMG_{}.JPG"])
    names = [pattern.format(i) for i in range(30)]
    classes = rng.choice([["cat", "dog"], ["0", "1", "2"], ["a, b", 'say "c"', "é;"], ["photo", "target", "class"]])
    rows = rng.sample(range(30), rng.randint(4, 20))
    truth = {row: classes[n % len(classes)] for n, row in enumerate(rows)}
    spell = rng.choice([str, lambda name: Path(name).stem, "/mnt/other/{}".format, "C:\\me\\photos\\{}".format])
    image = rng.choice(["image", "filename", "Image ID", "path", "id", "Bild"])
    label = rng.choice(["label", "Class", "target", "species"])
    columns = {image: [spell(names[row]) for row in rows], label: list(truth.values())}
    extras = {
        "": range(len(rows)),
        "patient_id": rng.sample(range(30), len(rows)),
        "age": rng.choices(range(30), k=len(rows)),
        "site": rng.choices("xyz", k=len(rows)),
        "score": [round(rng.random(), 3) for _ in rows],
    }
    columns |= rng.sample(sorted(extras.items(), key=str), rng.randint(0, 3))
    order = rng.sample(list(columns), len(columns))
    has_header = rng.random() < 0.8
    table = [order] if has_header else []
    table += zip(*(columns[heading] for heading in order), strict=True)
    return names, truth, table, has_header and image not in ("id", "Bild") and label != "species"


@pytest.mark.parametrize("seed", range(8))
def test_any_table_reads_back_the_same_or_is_refused(tmp_path, seed):
    rng = random.Random(seed)
    for _ in range(100):
        names, truth, table, is_plain = random_table(rng)
        text = io.StringIO()
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(text, delimiter=rng.choice(",;\t"), quoting=quoting).writerows(table)
        try:
            assert labels_of(tmp_path, text.getvalue(), names) == truth, text.getvalue()
        except BadInput as error:
            assert not is_plain, (error, text.getvalue())
