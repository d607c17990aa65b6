"""The `dnnc` command."""
