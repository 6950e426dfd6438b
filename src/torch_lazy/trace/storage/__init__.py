"""What stands behind a lazy tensor: its layout, its buffer, and the pool of storages."""
