"""Everything that is not a method: flags, run folders, devices, reading, features and answers."""
