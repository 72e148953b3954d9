"""Private. A module an operator: sizes give a layout, and a layout and addresses give launches.

Nothing here allocates, waits, or knows which device runs it.
"""
