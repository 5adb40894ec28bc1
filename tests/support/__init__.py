"""What the tests share. Start at `user.py`, which runs commands as a user would, and `tiny.py`, which builds models."""
