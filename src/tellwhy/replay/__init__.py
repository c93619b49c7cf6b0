"""Go over a recorded run again, through the same loop and without repeating a side effect."""
