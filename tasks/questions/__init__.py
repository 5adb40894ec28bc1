"""Makes a task's documents from a user's own file of questions, and refuses what could be read in two ways.

Start at `documents.read`. It takes rows from `tables`, asks `columns` which of them hold what, and has `answers` find
each right choice.
"""
