"""What the recorder learns of an op and of a call, once: its schema and its results' layouts."""
