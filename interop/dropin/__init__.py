"""What the stand-ins for SGLang, sgl-kernel and FlashInfer share. See docs/upstream.md."""
