"""The index policy, written once for every operator."""
