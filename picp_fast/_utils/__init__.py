"""What the subpackages share. Nothing here is public."""
