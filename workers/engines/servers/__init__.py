"""Speaks to inference servers over HTTP, for the `server` and `llamacpp` engines.

Start at `answering.py`, which has a server answer one request. `openai.py`, `llama.py` and `kobold.py` are the servers'
dialects, `probing.py` finds out which one a server speaks, and `client.py` retries while it is busy or away.
"""
