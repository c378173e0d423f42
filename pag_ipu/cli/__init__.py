"""The `pag-ipu` command."""
