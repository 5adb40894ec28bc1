"""Turns a sweep into jobs, and finds what is left to compute, before any engine starts.

Start at `planner`. For each checkpoint, `inspection` reads its files, `preparer` renders the tasks for its tokenizer,
and `engine_choice` settles its engine and engine key. Whatever files can show to be wrong is reported here.
"""
