"""What every other folder stands on: dtypes, limits, argument checks, `Value` and display."""
