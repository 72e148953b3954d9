"""Private. A module an operator: sizes give a layout, and a layout and addresses give launches.

Nothing here allocates or knows which device runs it, and only the checks in `contents` wait.
"""
