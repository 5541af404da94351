"""What the tests compare with: the equations in plain NumPy, and cells as a user writes them."""
