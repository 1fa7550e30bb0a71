"""The outputs of `hfi-export`: an artifact directory, or one graph for the whole score."""
