"""What every layer shares: dtypes, values, ops, trees, the program IR and scalar expressions."""
