"""One module a peer. Its functions take a problem and return the callable to be timed.

That callable launches on torch's current stream and can be captured in a CUDA graph. Whatever a
server would do once, such as repacking weights, happens before it is returned.
"""
