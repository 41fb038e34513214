"""The suite on which the defaults for frozen features are chosen and judged."""
