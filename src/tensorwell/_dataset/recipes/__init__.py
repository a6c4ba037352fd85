"""One module for each recipe. `node` says what they all provide."""
