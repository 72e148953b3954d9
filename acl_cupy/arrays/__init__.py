"""Private. The array API, which `acl_cupy` re-exports, and its adapters for each array library."""
