"""What every layer shares: dtypes, shardings, argument checks, the canonical form and the limits."""
