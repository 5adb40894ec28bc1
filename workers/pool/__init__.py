"""This is the pool process, which starts or joins Ray and relays messages between the driver and the workers.

It is a process of its own so that it outlives a killed driver long enough to stop everything, and so that Ray's signal
handlers, environment and global state stay out of the program that calls evalsweep.

Start at `relay.py`. `slot.py` carries one worker's messages, and finds out why it was lost.
"""
