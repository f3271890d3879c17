"""`balance`: corrects the reader so that each class in each group counts alike."""
