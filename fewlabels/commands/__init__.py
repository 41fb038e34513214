"""The commands of `python -m fewlabels`, which holds their flags. Each module has a `run(args)`."""
