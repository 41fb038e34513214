import random

import pytest

from fewlabels.csv_files import atomic, read_table, write_csv


def test_formulas_are_written_as_text_and_numbers_as_numbers(tmp_path):
    write_csv(tmp_path / "t.csv", ["=a", "b"], [["+1", -0.5], ["@x", None], ["-x", -3], ["'=x", "'x"], ["\tx", "é"]])
    assert (tmp_path / "t.csv").read_bytes().decode() == "'=a,b\r\n'+1,-0.5\r\n'@x,\r\n'-x,-3\r\n''=x,'x\r\n'\tx,é\r\n"


def test_any_text_comes_back(tmp_path):
    rng = random.Random(0)
    for _ in range(50):
        rows = [["".join(rng.choices("=+-@'\",;\t\n é", k=4)).strip() + "x" for _ in range(3)] for _ in range(3)]
        write_csv(tmp_path / "t.csv", ["a", "b", "c"], rows)
        assert read_table(tmp_path / "t.csv") == [["a", "b", "c"], *rows]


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
