"""The names that people give to the parts of a data set: of folders, of arrays and of label files."""

import re
from typing import NamedTuple

TRAIN, HELD_OUT, UNLABELLED, QUERIES = "train", "held out", "unlabelled", "queries"
ROLES = {
    **dict.fromkeys(["train", "training", "trn", "trainval", "labeled", "labelled"], TRAIN),
    **dict.fromkeys(["val", "valid", "validation", "test", "testing", "eval", "evaluation", "dev"], HELD_OUT),
    **dict.fromkeys(["tst", "holdout", "heldout"], HELD_OUT),
    **dict.fromkeys(["unlabeled", "unlabelled"], UNLABELLED),
    **dict.fromkeys(["pred", "predict", "prediction", "predictions", "inference"], QUERIES),
}
FILLERS = {"set", "split", "data", "dataset", "image", "images", "img", "imgs", "photos", "pictures", "files", "all"}
NOT_LABELLED = re.compile(r"\b(un|no|non|not|to|to be) ?label(s|l?ed)?\b")
JOINED = re.compile(r"(train|training|test|testing|val|valid|validation)(set|data|images)")


class SplitName(NamedTuple):
    role: str | None  # None if no word of the name has one
    rest: tuple[str, ...]  # its words that say something else: ("seg",) for seg_train, and () for TrainingSet2


def words(name: str) -> list[str]:
    """'TrainSet_2' -> train, set, 2."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|ID)", " ", name).casefold()
    return re.findall(r"[^\W\d_]+|\d+", spaced)


def split_name(name: str) -> SplitName:
    text = NOT_LABELLED.sub("unlabeled", " ".join(words(name)))
    text = re.sub(r"\b(hold|held) out", r"\1out", text)
    parts = JOINED.sub(r"\1 \2", text).split()
    roles = {ROLES[part] for part in parts if part in ROLES}
    rest = tuple(part for part in parts if part not in ROLES and part not in FILLERS and not part.isdigit())
    if HELD_OUT in roles and not {"train", "training"} & set(parts):  # test_unlabeled is a test set
        return SplitName(HELD_OUT, rest)
    return SplitName(next((role for role in (UNLABELLED, TRAIN, QUERIES) if role in roles), None), rest)


def is_filler(name: str) -> bool:
    """'images' or 'data set', which says nothing of what is inside."""
    return bool(words(name)) and set(words(name)) <= FILLERS
