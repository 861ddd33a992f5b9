"""The commands, a module for each subject. `catalogue` lists them."""
