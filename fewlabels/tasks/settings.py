"""The flags that all tasks have, and what the data says about the settings."""

from typing import Any

from fewlabels.features import pretrained
from fewlabels.flags import Parser, Preset, switch
from fewlabels.reading import options, sources


def add_flags(parser: Parser, encoder: str, *weights_aliases: str) -> None:
    """The data's flags and the encoder's."""
    options.add_flags(parser)
    pretrained.add_flags(parser, encoder, *weights_aliases)
    add = parser.add_argument_group("views").add_argument
    add("--flip", action=switch, default=True, help="mirror images at random (not for digits, text or signs)")


def add_answering_flags(parser: Parser, title: str) -> Any:
    add = parser.add_argument_group(title).add_argument
    add("--predict", metavar="DIR", help="answer for --dataset (default: the run's own) with this run's model")
    add("--freeze", action=switch, default=False, help="embed each image once, and train no encoder")
    return add


def facts(typed: Preset) -> dict[str, Any]:
    """The settings that follow from the data set, whatever the preset."""
    dataset = typed.get("dataset", "digits")
    return {"flip": sources.may_flip(dataset)}


def benchmark(typed: Preset) -> str | None:
    """The name of the benchmark, if the data is one."""
    dataset = typed.get("dataset", "digits")
    return dataset if sources.is_benchmark(dataset) else None


def usual_preset(typed: Preset, papers: Preset, scratch: str) -> str:
    """The preset that suits the data: a benchmark's in `papers`, "digits", "frozen", "fine-tune" or `scratch`."""
    kind = sources.kind(typed.get("dataset", "digits"))
    if kind == "table":
        return "frozen"
    usual = papers.get(benchmark(typed) or "", "digits" if kind == "glyphs" else "frozen")
    if usual != "frozen" and not typed.get("freeze"):
        return usual
    if typed.get("weights") == "none":
        return scratch
    return "frozen" if typed.get("freeze", True) else "fine-tune"
