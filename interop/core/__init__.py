"""Any framework's tensors, streams and allocators. Nothing here imports the rest of cumoe."""
