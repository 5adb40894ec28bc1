"""Everything that runs beside a model: the Ray pool, its workers, and their engines.

Start at `actor.py`, a worker, which hashes and loads a checkpoint and keeps one engine busy. `messages.py` lists what
the driver says to it through `pool/`. `engines/` answers requests, and `checkpoint/` reads a checkpoint's files.
"""
