"""What the plans keep on the device, and the calls that apply it."""
