"""Result records, and which inputs a resumed run must score. Shared by local runs and Ray."""
