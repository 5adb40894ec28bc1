"""Takes results in from other tools and stores, and gives them out to files and trackers.

Start at `importing.py` or `exporting.py`. Each tool has a reader, which turns its file into a `ResultsFile`, and
`merging.py` takes in another store.
"""
