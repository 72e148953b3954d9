"""What the operators share: specs, programs, tuning, devices, and the callers' libraries."""
