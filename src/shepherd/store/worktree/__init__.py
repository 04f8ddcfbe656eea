"""The user's directory and its Git repository. No other code reads or writes them."""
