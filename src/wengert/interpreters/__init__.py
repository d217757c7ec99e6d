"""The interpreters of ops, one level each: forward mode, reverse mode, batching, staging and device placement."""
