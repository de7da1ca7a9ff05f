"""What every layer shares: data types, batches, buffers and the cache directory."""
