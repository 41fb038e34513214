"""`load`: a benchmark's name or a path in, tensors out. docs/data-formats.md says what it reads."""

from fewlabels.reading.sources import Data, Split, is_benchmark, kind, load, may_flip

__all__ = ["Data", "Split", "is_benchmark", "kind", "load", "may_flip"]
