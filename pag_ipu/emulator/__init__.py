"""A strict implementation of PopXL's public API, compiled by XLA."""
