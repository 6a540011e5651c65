"""Arrow IPC files, in the file format and in the stream format."""
