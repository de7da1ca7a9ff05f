"""Published augmentation policies. Each sample takes its own operators, and pays for no others."""
