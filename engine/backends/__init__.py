"""A backend turns a stage into a function from tensors to tensors."""
