"""Reads and writes object storage, and keeps what a node has fetched in a bounded cache.

Start at `transfer.py`, which fetches one object into the cache of `cache.py`. `client.py` alone calls fsspec, and
`addresses.py` tells an address such as `s3://bucket/run` from a path. No module here imports fsspec until it is used.
"""
