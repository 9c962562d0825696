"""What goes into each step. Plain logic, with no llama.cpp or socket calls."""
