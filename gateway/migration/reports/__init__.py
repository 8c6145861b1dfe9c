"""The reports of `check` and `replay`, in each format."""
