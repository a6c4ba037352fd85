"""Installs the package in fresh environments outside the checkout, and uses it there."""
