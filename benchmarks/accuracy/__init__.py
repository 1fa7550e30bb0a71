"""The accuracy evaluation of `hfi eval`."""
