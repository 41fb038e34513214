"""From the user's files to tensors: benchmarks, folders, arrays and label files."""
