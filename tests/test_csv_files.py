import random
import unicodedata

import pytest

from fewlabels.csv_files import atomic, read_table, write_csv
from fewlabels.messages import BadInput
from fewlabels.reading.label_files import read_labels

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
        ("a/1.jpg,cat,black\n", "2 columns that could be the labels"),
        ("image,label,label\na/1.jpg,cat,dog\n", "2 columns that could be the labels"),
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
    assert labels_of(tmp_path, f"a/1.jpg,{one}\nb/3.PNG,{other}\n") == {0: one, 2: other}
    assert f"{one!r} and {other!r} count as two classes" in capsys.readouterr().err


def test_formulas_are_written_as_text_and_numbers_as_numbers(tmp_path):
    write_csv(tmp_path / "t.csv", ["=a", "b"], [["+1", -0.5], ["@x", None], ["-x", -3], ["'=x", "'x"], ["\tx", "é"]])
    assert (tmp_path / "t.csv").read_bytes().decode() == "'=a,b\r\n'+1,-0.5\r\n'@x,\r\n'-x,-3\r\n''=x,'x\r\n'\tx,é\r\n"


def test_any_text_comes_back(tmp_path):
    rng = random.Random(0)
    for _ in range(50):
        rows = [["".join(rng.choices("=+-@'\",;\t\n é", k=4)).strip() + "x" for _ in range(3)] for _ in range(3)]
        write_csv(tmp_path / "t.csv", ["a", "b", "c"], rows)
        assert read_table(tmp_path / "t.csv") == [["a", "b", "c"], *rows]


def test_our_predictions_are_a_label_file_whatever_the_names(tmp_path):
    names = ["=sum.jpg", "caf\udce9.jpg", "a;b,c.jpg", " space.jpg", "é.jpg", "e\u0301.jpg", "back\\slash.jpg"]
    rows = [(name, f"-{i}", 0.5) for i, name in enumerate(names)]
    write_csv(tmp_path / "p.csv", ["image", "label", "confidence"], rows)
    assert read_labels(tmp_path / "p.csv", names) == {i: f"-{i}" for i in range(len(names))}


def test_a_failed_write_keeps_the_old_file_and_names_it(tmp_path):
    path = tmp_path / "out" / "checkpoint.pt"
    path.parent.mkdir()
    with atomic(path) as file:
        file.write(b"old")
    with pytest.raises(OSError, match=r"No space left.*checkpoint\.pt'"), atomic(path) as file:
        file.write(b"new")
        raise OSError(28, "No space left on device")
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]
